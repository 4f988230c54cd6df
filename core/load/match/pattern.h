// The names and globs with which a load chooses, leaves out and renames keys. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

/// A dotted name or a glob. It fits a name if it fits all of it, or its beginning up to a dot. In a
/// glob, `*` is any text, as little as will do, `?` is any one character, and `[...]` is one of
/// several.
class Pattern {
 public:
  /// The first reading of `text` that fits any of these names: as it is written, then also on names
  /// without their wrappers, and then as a glob on both. Nothing if none does.
  static std::optional<Pattern> fitting(const std::string& text,
                                        const std::vector<std::string>& names);

  [[nodiscard]] bool fits(const std::string& name) const { return split(name).has_value(); }

  /// `name`, with `replacement` in place of what the pattern fits. Each `*` in the replacement
  /// becomes what the next `*` of a glob stood for. Nothing if the pattern does not fit.
  /// Throws if the replacement has more stars than the glob.
  [[nodiscard]] std::optional<std::string> rewrite(const std::string& name,
                                                   const std::string& replacement) const;

  /// How many characters the pattern spells out. Of two renames, the one with more applies.
  [[nodiscard]] std::size_t specificity() const;

 private:
  /// How the text of a pattern is read. A glob also looks through wrappers.
  enum class Reading : std::uint8_t { Literal, LiteralWithoutWrappers, Glob };
  /// A part between stars. Each item stands for one character: it is that, "?" or "[...]".
  using Segment = std::vector<std::string>;
  /// A name that fits, taken apart.
  struct Split {
    std::vector<std::string> starred = {};  // what each star stood for
    std::string rest = {};                  // what follows the pattern and a dot
  };

  Pattern(std::string_view text, Reading reading);
  [[nodiscard]] bool is_glob() const { return reading_ == Reading::Glob; }
  /// Whether `name` has the characters of `segment` from `position` on.
  [[nodiscard]] bool is_at(const Segment& segment, const std::string& name,
                           std::size_t position) const;
  /// Tries `name` as it is written, and then without its wrappers if the reading allows that.
  [[nodiscard]] std::optional<Split> split(const std::string& name) const;
  [[nodiscard]] std::optional<Split> split_as_written(const std::string& name) const;

  std::vector<Segment> segments_{1};
  Reading reading_;
};

/// Joins two dotted names, either of which may be empty.
std::string join_names(const std::string& first, const std::string& second);

}  // namespace shardkeep
