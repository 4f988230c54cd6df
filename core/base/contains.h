#pragma once

#include <algorithm>

namespace shardkeep {

/// Whether a range has an element equal to `value`, as std::ranges::contains of C++23.
bool contains(const auto& range, const auto& value) {
  return std::ranges::find(range, value) != std::ranges::end(range);
}

}  // namespace shardkeep
