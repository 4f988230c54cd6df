// Fits globs to names by hand, because a rename needs what each star stood for, and fnmatch() does
// not tell.
#include "load/match/pattern.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "load/match/wrappers.h"

namespace shardkeep {

std::string join_names(const std::string& first, const std::string& second) {
  return first + (first.empty() || second.empty() ? "" : ".") + second;
}

Pattern::Pattern(std::string_view text, Reading reading) : reading_(reading) {
  while (!text.empty()) {
    const std::size_t close = is_glob() && text.front() == '[' ? text.find(']', 2) : 0;
    const std::string_view item = text.substr(0, close == std::string_view::npos ? 1 : close + 1);
    if (is_glob() && item == "*") {
      segments_.emplace_back();
    } else {
      segments_.back().emplace_back(item);
    }
    text.remove_prefix(item.size());
  }
}

std::optional<Pattern> Pattern::fitting(const std::string& text,
                                        const std::vector<std::string>& names) {
  for (const Reading reading : {Reading::Literal, Reading::LiteralWithoutWrappers, Reading::Glob}) {
    Pattern pattern(text, reading);
    if (std::ranges::any_of(names, [&](const std::string& name) { return pattern.fits(name); })) {
      return pattern;
    }
  }
  return std::nullopt;
}

bool Pattern::is_at(const Segment& segment, const std::string& name, std::size_t position) const {
  if (position + segment.size() > name.size()) return false;
  return std::ranges::all_of(segment, [&](const std::string& item) {
    const std::string letter(1, name[position++]);
    if (item.size() > 1) return ::fnmatch(item.c_str(), letter.c_str(), 0) == 0;
    return item == letter || (is_glob() && item == "?");
  });
}

std::optional<Pattern::Split> Pattern::split(const std::string& name) const {
  const std::optional<Split> found = split_as_written(name);
  return found || reading_ == Reading::Literal ? found : split_as_written(without_wrappers(name));
}

std::optional<Pattern::Split> Pattern::split_as_written(const std::string& name) const {
  if (segments_.size() == 1 && segments_.front().empty()) return Split{.rest = name};  // the root
  Split found;
  std::size_t done = 0;
  for (const Segment& segment : segments_) {
    const auto is_place = [&](std::size_t start) {
      const std::size_t end = start + segment.size();
      return is_at(segment, name, start) &&
             (&segment != &segments_.back() || end == name.size() || name[end] == '.');
    };
    // Each segment takes its earliest place, and the last must end where a word of the name does.
    const bool follows_star = &segment != &segments_.front();
    std::size_t start = done;
    while (follows_star && start < name.size() && !is_place(start)) ++start;
    if (!is_place(start)) return std::nullopt;
    if (follows_star) found.starred.push_back(name.substr(done, start - done));
    done = start + segment.size();
  }
  found.rest = name.substr(std::min(done + 1, name.size()));
  return found;
}

std::optional<std::string> Pattern::rewrite(const std::string& name,
                                            const std::string& replacement) const {
  const std::optional<Split> found = split(name);
  if (!found) return std::nullopt;
  std::string start;
  std::size_t stars = 0;
  for (const char letter : replacement) {
    if (letter != '*' || !is_glob()) {
      start += letter;
    } else if (stars < found->starred.size()) {
      start += found->starred[stars++];
    } else {
      fail(ErrorCode::Usage, "the new name ", in_quotes(replacement),
           " has more stars than the glob that it replaces");
    }
  }
  return join_names(start, found->rest);
}

std::size_t Pattern::specificity() const {
  std::size_t characters = 0;
  for (const Segment& segment : segments_) characters += segment.size();
  return characters;
}

}  // namespace shardkeep
