// A stand-in for std::ranges::contains, which comes only with C++23.
#pragma once

#include <algorithm>

namespace shardkeep {

/// Whether a range has an element equal to `value`.
bool contains(const auto& range, const auto& value) {
  return std::ranges::find(range, value) != std::ranges::end(range);
}

}  // namespace shardkeep
