// What the formats share in which each rank writes files of its own, and nothing lists them.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardkeep {

/// Throws ErrorCode::FileLost for a file that a checkpoint of `stack` must have. `way_out` is added
/// to the message.
[[noreturn]] inline void fail_for_missing_rank_file(std::string_view stack, const std::string& name,
                                                    const std::string& path,
                                                    std::string_view way_out = "") {
  fail({.code = ErrorCode::FileLost, .path = path}, "it is a checkpoint of ", stack, " that lacks ",
       name,
       ": the save never finished, or the file is lost. If each host saved to a directory of its "
       "own, load on all those hosts, or copy their directories into one",
       way_out);
}

/// If the ranks' values are not all equal: the position of one that is likely to be wrong, and of
/// one that contradicts it. A single odd one among three or more is always the one that is blamed.
template <typename Value>
std::optional<std::pair<std::size_t, std::size_t>> find_odd_one(const std::vector<Value>& values) {
  const auto other =
      std::ranges::find_if(values, [&](const Value& one) { return one != values[0]; });
  if (other == values.end()) return std::nullopt;
  const auto position = static_cast<std::size_t>(other - values.begin());
  const bool is_first_odd =
      std::ranges::count(values, *other) > std::ranges::count(values, values[0]);
  return is_first_odd ? std::pair<std::size_t, std::size_t>(0, position)
                      : std::pair<std::size_t, std::size_t>(position, 0);
}

}  // namespace shardkeep
