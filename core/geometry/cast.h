// Conversion of elements from one dtype to another, for a load that casts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "geometry/dtype.h"

namespace shardkeep {

/// Equally spaced elements in memory.
struct Row {
  std::byte* data;
  std::int64_t stride;  // in bytes
  const DType* dtype;
};

/// Whether cast_row() can convert between these dtypes.
bool can_cast(const DType& from, const DType& to);

/// Converts `count` elements, and requires can_cast(). Floats round once, to nearest with ties to
/// even, and overflow to infinity or, in a type that has none, to NaN. A float becomes an integer
/// by truncation, and an integer that does not fit wraps.
void cast_row(const Row& from, const Row& to, std::int64_t count);

}  // namespace shardkeep
