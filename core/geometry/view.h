// Boxes of a tensor in host memory, and copies between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "geometry/box.h"
#include "geometry/dtype.h"

namespace shardkeep {

/// Where the elements of one box lie. It borrows the memory.
struct View {
  Box box;
  const DType* dtype = nullptr;
  std::byte* data = nullptr;  // the box's first element
  Dims strides;               // in bytes

  /// A view of row-major memory without gaps.
  static View packed(const Box& box, const DType& dtype, std::byte* data);

  [[nodiscard]] std::int64_t bytes() const { return box.elements() * dtype->size; }
  [[nodiscard]] std::byte* address_of(const Dims& position) const;
};

/// Copies `part`, which both views contain, casting if their dtypes differ.
void copy_box(const View& from, const View& to, const Box& part);

/// Bytes [begin, end) of a box as it is stored: packed in row-major order.
struct PackedRange {
  const Box* box;
  const DType* dtype;
  std::int64_t begin;
  std::int64_t end;
};

/// Writes the range to `out` from `source`, which contains its box.
void pack(const View& source, const PackedRange& range, std::byte* out);

/// Copies the elements that `target` has room for out of the range, which lies at `in`.
void unpack(const std::byte* in, const PackedRange& range, const View& target);

/// Where the range lies in `view` byte for byte, or null if it takes unpack() to put it there.
std::byte* find_in_place(const PackedRange& range, const View& view);

}  // namespace shardkeep
