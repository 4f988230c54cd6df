// Strided copies. Axes that are contiguous on both sides are joined, so most end in one memcpy.
#include "geometry/view.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/stream_copy.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// One loop of a copy. Strides are in bytes.
struct Axis {
  std::int64_t size;
  std::int64_t from_stride;
  std::int64_t to_stride;
};

/// The axes to loop over, outermost first, with those that continue one another joined.
std::vector<Axis> join_axes(const View& from, const View& to, const Box& part) {
  std::vector<Axis> axes;
  for (std::size_t i = 0; i < part.axes(); ++i) {
    Axis axis{part.sizes[i], from.strides[i], to.strides[i]};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from_stride == axis.size * axis.from_stride &&
        axes.back().to_stride == axis.size * axis.to_stride) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  if (axes.empty())
    axes.push_back({.size = 1, .from_stride = from.dtype->size, .to_stride = to.dtype->size});
  return axes;
}

template <std::size_t kSize>
void copy_elements(Row from, Row to, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to.data + (i * to.stride), from.data + (i * from.stride), kSize);
  }
}

void copy_row(const Row& from, const Row& to, std::int64_t count) {
  const std::int64_t size = from.dtype->size;
  if (from.dtype != to.dtype) {
    cast_row(from, to, count);
  } else if (from.stride == size && to.stride == size) {
    std::memcpy(to.data, from.data, count * size);
  } else {
    switch (size) {
      case 1: copy_elements<1>(from, to, count); break;
      case 2: copy_elements<2>(from, to, count); break;
      case 4: copy_elements<4>(from, to, count); break;
      case 8: copy_elements<8>(from, to, count); break;
      default: copy_elements<16>(from, to, count);
    }
  }
}

/// Whether, on either side, the next row lies closer than the next element of a row.
bool is_transposed(const Axis& rows, const Axis& columns) {
  return std::abs(rows.from_stride) < std::abs(columns.from_stride) ||
         std::abs(rows.to_stride) < std::abs(columns.to_stride);
}

/// A blocked transpose: copies a few columns at a time, whose cache lines then serve all the rows.
void copy_in_tiles(const Row& from, const Row& to, const Axis& rows, std::int64_t columns) {
  constexpr std::int64_t kSide = 16;
  for (std::int64_t first = 0; first < columns; first += kSide) {
    Row source{from.data + (first * from.stride), from.stride, from.dtype};
    Row target{to.data + (first * to.stride), to.stride, to.dtype};
    for (std::int64_t row = 0; row < rows.size; ++row) {
      copy_row(source, target, std::min(kSide, columns - first));
      source.data += rows.from_stride;
      target.data += rows.to_stride;
    }
  }
}

/// Copies by nested loops over `axes`. The rows have the strides of the innermost axis.
void copy_axes(const Row& from, const Row& to, std::span<const Axis> axes) {
  const Axis& axis = axes.front();
  if (axes.size() == 1) {
    copy_row(from, to, axis.size);
    return;
  }
  if (axes.size() == 2 && is_transposed(axis, axes.back())) {
    copy_in_tiles(from, to, axis, axes.back().size);
    return;
  }
  for (std::int64_t i = 0; i < axis.size; ++i) {
    copy_axes({from.data + (i * axis.from_stride), from.stride, from.dtype},
              {to.data + (i * axis.to_stride), to.stride, to.dtype}, axes.subspan(1));
  }
}

/// Visits the range as a few packed views. `memory` holds the range's bytes.
void for_each_packed_view(const PackedRange& range, std::byte* memory, auto visit) {
  const std::int64_t size = range.dtype->size;
  for_each_box_in_range(
      *range.box, range.begin / size, range.end / size, [&](const Box& part, std::int64_t first) {
        visit(View::packed(part, *range.dtype, memory + ((first * size) - range.begin)));
      });
}

/// Copies the elements of `part` that the range holds. Bisects `part` along its axis of the widest
/// stride, until each half lies wholly within the range or wholly outside it.
void unpack_part(std::byte* in, const PackedRange& range, const Dims& strides, const View& target,
                 const Box& part) {
  std::int64_t first = 0;
  std::int64_t length = range.dtype->size;
  std::size_t outermost = part.axes();
  for (std::size_t axis = 0; axis < part.axes(); ++axis) {
    first += (part.offsets[axis] - range.box->offsets[axis]) * strides[axis];
    length += (part.sizes[axis] - 1) * strides[axis];
    if (part.sizes[axis] > 1 && (outermost == part.axes() || strides[axis] > strides[outermost])) {
      outermost = axis;
    }
  }
  if (range.begin <= first && first + length <= range.end) {
    copy_box({part, range.dtype, in + (first - range.begin), strides}, target, part);
  } else if (range.begin < first + length && first < range.end && outermost < part.axes()) {
    Box half = part;
    half.sizes[outermost] /= 2;
    unpack_part(in, range, strides, target, half);
    half.offsets[outermost] += half.sizes[outermost];
    half.sizes[outermost] = part.sizes[outermost] - half.sizes[outermost];
    unpack_part(in, range, strides, target, half);
  }
}

}  // namespace

View View::of_bytes(std::byte* data, std::int64_t bytes) {
  static const DType& byte = dtype_named("uint8");
  return packed(Box::whole({bytes}), byte, data);
}

View View::packed(Box box, const DType& dtype, std::byte* data) {
  Dims strides(box.axes());
  std::int64_t stride = dtype.size;
  for (std::size_t axis = box.axes(); axis-- > 0; stride *= box.sizes[axis]) strides[axis] = stride;
  return {.box = std::move(box), .dtype = &dtype, .data = data, .strides = std::move(strides)};
}

std::byte* View::address_of(const Dims& position) const {
  std::int64_t distance = 0;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    distance += (position[axis] - box.offsets[axis]) * strides[axis];
  }
  return data + distance;
}

bool is_row_major(const Box& box, const Dims& strides, std::int64_t element_bytes) {
  std::int64_t stride = element_bytes;
  for (std::size_t axis = box.axes(); axis-- > 0; stride *= box.sizes[axis]) {
    if (box.sizes[axis] > 1 && strides[axis] != stride) return false;
  }
  return true;
}

void copy_box(const View& from, const View& to, const Box& part) {
  if (part.empty()) return;
  const std::vector<Axis> axes = join_axes(from, to, part);
  copy_axes({from.address_of(part.offsets), axes.back().from_stride, from.dtype},
            {to.address_of(part.offsets), axes.back().to_stride, to.dtype}, axes);
}

void pack(const View& source, const PackedRange& range, std::byte* out) {
  for_each_packed_view(range, out, [&](const View& part) { copy_box(source, part, part.box); });
}

void unpack(const std::byte* in, const PackedRange& range, const View& target) {
  if (std::byte* out = target.box == *range.box ? find_in_place(range, target) : nullptr) {
    stream_copy(out, in, range.end - range.begin);
    return;
  }
  // A View does not tell sources from targets; these are only read.
  for_each_packed_view(range, const_cast<std::byte*>(in), [&](const View& part) {
    if (const auto common = intersect(part.box, target.box)) copy_box(part, target, *common);
  });
}

void unpack_strided(const std::byte* in, const PackedRange& range, const Dims& strides,
                    const View& target) {
  if (const auto common = intersect(*range.box, target.box)) {
    unpack_part(const_cast<std::byte*>(in), range, strides, target, *common);
  }
}

std::byte* find_in_place(const PackedRange& range, const View& view) {
  if (range.dtype != view.dtype) return nullptr;
  const Box& box = *range.box;
  const std::int64_t size = range.dtype->size;
  if (!is_row_major(box, view.strides, size)) return nullptr;
  if (view.box == box) return view.data + range.begin;
  std::byte* start = nullptr;
  bool contained = true;
  for_each_box_in_range(box, range.begin / size, range.end / size,
                        [&](const Box& part, std::int64_t /*first*/) {
                          contained = contained && view.box.contains(part);
                          if (contained && start == nullptr) start = view.address_of(part.offsets);
                        });
  return contained ? start : nullptr;
}

bool has_distinct_elements(const Dims& sizes, const Dims& strides, std::int64_t element_bytes) {
  if (std::ranges::count(sizes, 0) > 0) return true;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1) axes.emplace_back(std::abs(strides.at(axis)), sizes[axis]);
  }
  std::ranges::sort(axes);
  // From the innermost axis outwards, each step must pass all that the axes within it span.
  std::int64_t span = element_bytes;
  for (const auto& [stride, size] : axes) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

}  // namespace shardkeep
