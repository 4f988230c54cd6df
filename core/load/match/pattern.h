// The names and globs with which a load chooses, leaves out and renames keys.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

/// A pattern fits a dotted name if it fits all of it, or its beginning up to a dot. In a glob, `*`
/// is any text, as little as will do, `?` is any one character, and `[...]` is one of several.
class Pattern {
 public:
  /// The first reading of `text` that fits any of these names: as it is written, then also on names
  /// without their wrappers, and then as a glob on both. Nothing if none does.
  static std::optional<Pattern> fitting(const std::string& text,
                                        const std::vector<std::string>& names);

  [[nodiscard]] bool fits(const std::string& name) const { return split(name).has_value(); }

  /// `name`, with `replacement` in place of what the pattern fits. Each `*` in the replacement
  /// becomes what the next `*` of a glob stood for. Nothing if the pattern does not fit.
  [[nodiscard]] std::optional<std::string> rewrite(const std::string& name,
                                                   const std::string& replacement) const;

  /// How many characters it spells out. Of two renames, the one with more is the more specific.
  [[nodiscard]] std::size_t specificity() const;

 private:
  /// The parts between stars. Each item stands for one character: it is that, "?" or "[...]".
  using Run = std::vector<std::string>;
  struct Split {
    std::vector<std::string> starred;
    std::string rest;  // after the dot
  };

  Pattern(std::string_view text, bool is_glob, bool unwraps);
  [[nodiscard]] bool is_at(const Run& run, const std::string& name, std::size_t position) const;
  [[nodiscard]] std::optional<Split> split(const std::string& name) const;
  [[nodiscard]] std::optional<Split> split_as_written(const std::string& name) const;

  std::vector<Run> runs_{1};
  bool is_glob_;
  bool unwraps_;
};

/// Joins two dotted names, either of which may be empty.
std::string join_names(const std::string& first, const std::string& second);

}  // namespace shardkeep
