#include "load/match/pattern.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "load/match/wrappers.h"

namespace shardkeep {

std::string join_names(const std::string& first, const std::string& second) {
  return first + (first.empty() || second.empty() ? "" : ".") + second;
}

Pattern::Pattern(std::string_view text, bool is_glob, bool unwraps)
    : is_glob_(is_glob), unwraps_(unwraps) {
  while (!text.empty()) {
    const std::size_t close = is_glob && text.front() == '[' ? text.find(']', 2) : 0;
    const std::string_view item = text.substr(0, close == std::string_view::npos ? 1 : close + 1);
    if (is_glob && item == "*") {
      runs_.emplace_back();
    } else {
      runs_.back().emplace_back(item);
    }
    text.remove_prefix(item.size());
  }
}

std::optional<Pattern> Pattern::fitting(const std::string& text,
                                        const std::vector<std::string>& names) {
  for (const Pattern& pattern :
       {Pattern(text, false, false), Pattern(text, false, true), Pattern(text, true, true)}) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return pattern.fits(name); })) {
      return pattern;
    }
  }
  return std::nullopt;
}

bool Pattern::is_at(const Run& run, const std::string& name, std::size_t position) const {
  if (position + run.size() > name.size()) return false;
  return std::ranges::all_of(run, [&](const std::string& item) {
    const std::string letter(1, name[position++]);
    if (item.size() > 1) return ::fnmatch(item.c_str(), letter.c_str(), 0) == 0;
    return item == letter || (is_glob_ && item == "?");
  });
}

std::optional<Pattern::Split> Pattern::split(const std::string& name) const {
  const std::optional<Split> found = split_as_written(name);
  return found || !unwraps_ ? found : split_as_written(without_wrappers(name));
}

std::optional<Pattern::Split> Pattern::split_as_written(const std::string& name) const {
  if (runs_.size() == 1 && runs_.front().empty()) return Split{{}, name};  // the root
  Split found;
  std::size_t done = 0;
  for (const Run& run : runs_) {
    const auto is_place = [&](std::size_t start) {
      const std::size_t end = start + run.size();
      return is_at(run, name, start) &&
             (&run != &runs_.back() || end == name.size() || name[end] == '.');
    };
    const bool follows_star = &run != &runs_.front();
    std::size_t start = done;
    while (follows_star && start < name.size() && !is_place(start)) ++start;
    if (!is_place(start)) return std::nullopt;
    if (follows_star) found.starred.push_back(name.substr(done, start - done));
    done = start + run.size();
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
    if (letter != '*' || !is_glob_) {
      start += letter;
    } else if (stars < found->starred.size()) {
      start += found->starred[stars++];
    } else {
      fail("the new name ", in_quotes(replacement),
           " has more stars than the glob that it replaces");
    }
  }
  return join_names(start, found->rest);
}

std::size_t Pattern::specificity() const {
  std::size_t characters = 0;
  for (const Run& run : runs_) characters += run.size();
  return characters;
}

}  // namespace shardkeep
