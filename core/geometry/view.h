// Boxes of a tensor in host memory, and copies between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "geometry/box.h"
#include "geometry/dtype.h"

namespace shardkeep {

/// The elements of one box in host memory. A view borrows that memory.
struct View {
  Box box;
  const DType* dtype = nullptr;
  std::byte* data = nullptr;  // the box's first element
  Dims strides;               // in bytes
  /// Above zero for a shard of a tensor subclass: `data` then has that many bytes of its pickle,
  /// in place of elements.
  std::int64_t opaque_bytes = 0;

  /// A view of row-major memory without gaps.
  static View packed(Box box, const DType& dtype, std::byte* data);

  /// A view of plain bytes.
  static View of_bytes(std::byte* data, std::int64_t bytes);

  /// What goes into the file: the view itself, or the bytes of an opaque one.
  [[nodiscard]] View stored() const {
    return opaque_bytes == 0 ? *this : of_bytes(data, opaque_bytes);
  }
  [[nodiscard]] std::int64_t bytes() const { return box.elements() * dtype->size; }
  [[nodiscard]] std::byte* address_of(const Dims& position) const;
};

/// Whether these strides, in bytes, leave the box in row-major order without gaps.
bool is_row_major(const Box& box, const Dims& strides, std::int64_t element_bytes);

/// Copies `part`, which both views contain, casting if their dtypes differ.
void copy_box(const View& from, const View& to, const Box& part);

/// Bytes [begin, end) of a box as it is stored: packed in row-major order. A range begins and ends
/// between elements.
struct PackedRange {
  const Box* box;
  const DType* dtype;
  std::int64_t begin;
  std::int64_t end;
};

/// Gathers the range from `source`, which must contain its box, into the bytes at `out`.
void pack(const View& source, const PackedRange& range, std::byte* out);

/// Scatters the range, whose bytes lie at `in`, into `target`. Elements outside that are skipped.
void unpack(const std::byte* in, const PackedRange& range, const View& target);

/// As unpack(), for a box that is stored with any strides, none negative. The box's first element
/// is at byte 0, so the range may begin at a negative offset.
void unpack_strided(const std::byte* in, const PackedRange& range, const Dims& strides,
                    const View& target);

/// Where `view` holds the range byte for byte, so that I/O needs no copy. Null if it does not.
std::byte* find_in_place(const PackedRange& range, const View& view);

/// Whether the strides, in bytes, keep all elements apart, as those of a load's target must. True
/// for whatever slicing and transposing can make, and false for a broadcast or a sliding window.
bool has_distinct_elements(const Dims& sizes, const Dims& strides, std::int64_t element_bytes);

}  // namespace shardkeep
