#include "manifest/mapped_tensor.h"

#include <algorithm>
#include <set>

#include "base/budget.h"
#include "base/limits.h"
#include "geometry/tiling.h"

namespace shardkeep {
namespace {

/// Throws that an operation cannot be applied to a tensor.
template <typename... Parts>
[[noreturn]] void fail_to_map(const char* verb, const MappedTensor& tensor, const Parts&... why) {
  fail({.code = ErrorCode::Usage, .key = tensor.label}, "the layout map cannot ", verb, " ",
       tensor.label.empty() ? "a tensor" : in_quotes(tensor.label), " of shape ",
       shape_text(tensor.shape), ": ", why...);
}

/// The axis as a position among `count` axes.
std::size_t axis_among(const char* verb, const MappedTensor& tensor, std::int64_t axis,
                       std::size_t count) {
  const auto axes = static_cast<std::int64_t>(count);
  if (axis < -axes || axis >= axes) fail_to_map(verb, tensor, "there is no axis ", axis);
  return static_cast<std::size_t>(axis < 0 ? axis + axes : axis);
}

/// A tensor of a new shape, in which each part has become the parts that `change` makes of its map.
MappedTensor with_maps(const MappedTensor& tensor, const Dims& shape, auto change) {
  MappedTensor changed{
      .shape = shape, .dtype = tensor.dtype, .label = tensor.label, .fault = tensor.fault};
  for (const MappedPart& part : tensor.parts) {
    for (BoxMap& map : change(part.map)) {
      changed.parts.push_back(
          {.kind = part.kind, .array = part.array, .scaling = part.scaling, .map = std::move(map)});
    }
    require_within(std::ssize(changed.parts), limits::kMappedParts, "parts in a mapped tensor");
  }
  return changed;
}

/// What lies within a box. The box may reach beyond the tensor, and then has no parts there.
MappedTensor cut_out(const MappedTensor& tensor, const Box& box) {
  return with_maps(tensor, box.sizes, [&](const BoxMap& whole) {
    std::vector<BoxMap> maps = clip(whole, Side::Result, box);
    for (BoxMap& map : maps) {
      for (std::size_t axis = 0; axis < box.axes(); ++axis)
        map.result_origin[axis] -= box.offsets[axis];
    }
    return maps;
  });
}

Dims with_axis(Dims shape, std::size_t axis, std::int64_t size) {
  shape.insert(shape.begin() + static_cast<std::ptrdiff_t>(axis), size);
  return shape;
}

/// Adds the parts of `piece` to `whole`, at these offsets.
void place(MappedTensor& whole, const Dims& offsets, const MappedTensor& piece) {
  if (whole.dtype != nullptr && piece.dtype != nullptr && whole.dtype != piece.dtype) {
    fail_to_map("join", piece, "it is ", piece.dtype->name, ", but ", in_quotes(whole.label),
                " is ", whole.dtype->name);
  }
  if (whole.dtype == nullptr) whole.dtype = piece.dtype;
  if (whole.label.empty()) whole.label = piece.label;
  if (whole.fault.empty()) whole.fault = piece.fault;
  for (MappedPart part : piece.parts) {
    for (std::size_t axis = 0; axis < offsets.size(); ++axis)
      part.map.result_origin[axis] += offsets[axis];
    whole.parts.push_back(std::move(part));
  }
  require_within(std::ssize(whole.parts), limits::kMappedParts, "parts in a mapped tensor");
}

const MappedTensor& first_of(const char* verb, const std::vector<MappedTensor>& tensors) {
  if (tensors.empty()) fail(ErrorCode::Usage, "the layout map has no tensors to ", verb);
  return tensors.front();
}

void require_valid(const Dims& shape) {
  if (!is_valid_shape(shape))
    fail(ErrorCode::Usage, "the layout map cannot make a tensor of shape ", shape_text(shape));
}

}  // namespace

MappedTensor MappedTensor::stored(int array, const Dims& shape, const DType& dtype,
                                  std::string key) {
  MappedTensor tensor = filler(MappedPart::Kind::Stored, shape);
  for (MappedPart& part : tensor.parts) part.array = array;
  tensor.dtype = &dtype;
  tensor.label = std::move(key);
  return tensor;
}

MappedTensor MappedTensor::filler(MappedPart::Kind kind, const Dims& shape) {
  require_valid(shape);
  MappedTensor tensor{.shape = shape};
  if (!Box::whole(shape).empty())
    tensor.parts.push_back({.kind = kind, .map = BoxMap::identity(shape)});
  return tensor;
}

MappedTensor MappedTensor::slice(std::int64_t axis, std::int64_t start, std::int64_t count,
                                 std::int64_t step) const {
  const std::size_t along = axis_among("slice", *this, axis, shape.size());
  if (step < 1) fail_to_map("slice", *this, "the step must be positive");
  if (count <= 1) step = 1;
  const std::int64_t room = shape[along] - start;
  if (start < 0 || count < 0 || (count > 0 && (room < 1 || (room - 1) / step < count - 1)))
    fail_to_map("slice", *this, "the slice is out of range on axis ", along);
  Box box = Box::whole(shape);
  box.offsets[along] = start;
  box.sizes[along] = count * step;
  if (step == 1) return cut_out(*this, box);
  // Every step-th element is the first column, if the axis is cut into rows of that length.
  Dims sliced = shape;
  sliced[along] = count;
  const MappedTensor rows = cut_out(*this, box).reshape(with_axis(sliced, along + 1, step));
  return cut_out(rows, Box::whole(with_axis(sliced, along + 1, 1))).reshape(sliced);
}

MappedTensor MappedTensor::permute(const Dims& order) const {
  std::vector<std::size_t> new_axis(shape.size(), shape.size());
  Dims permuted;
  for (const std::int64_t axis : order) {
    const std::size_t old_axis = axis_among("transpose", *this, axis, shape.size());
    new_axis[old_axis] = permuted.size();
    permuted.push_back(shape[old_axis]);
  }
  if (order.size() != shape.size() || std::ranges::count(new_axis, shape.size()) > 0)
    fail_to_map("transpose", *this, shape_text(order), " does not name each axis once");
  return with_maps(*this, permuted, [&](const BoxMap& map) {
    BoxMap moved = map;
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      moved.result_origin[new_axis[axis]] = map.result_origin[axis];
    for (BoxMap::Loop& loop : moved.loops) loop.result.axis = new_axis[loop.result.axis];
    return reshape_result(moved, permuted, permuted);  // which puts the loops in order
  });
}

MappedTensor MappedTensor::reshape(Dims new_shape) const {
  const std::string asked = shape_text(new_shape);
  const std::int64_t elements = Box::whole(shape).elements();
  if (const auto open = std::ranges::find(new_shape, -1); open != new_shape.end()) {
    *open = 1;
    const std::int64_t others = is_valid_shape(new_shape) ? Box::whole(new_shape).elements() : 0;
    *open = others == 0 ? -1 : elements / others;
  }
  if (!is_valid_shape(new_shape) || Box::whole(new_shape).elements() != elements)
    fail_to_map("reshape", *this, "its elements do not fill the shape ", asked);
  return with_maps(*this, new_shape,
                   [&](const BoxMap& map) { return reshape_result(map, shape, new_shape); });
}

int MappedTensor::whole_array() const {
  const bool is_unmoved =
      parts.size() == 1 && !parts.front().scaling && parts.front().map == BoxMap::identity(shape);
  return is_unmoved ? parts.front().array : kNone;
}

std::vector<int> MappedTensor::arrays() const {
  std::vector<int> found;
  std::set<int> seen{kNone};
  for (const MappedPart& part : parts) {
    if (seen.insert(part.array).second) found.push_back(part.array);
  }
  return found;
}

bool MappedTensor::has_kept_part() const {
  return std::ranges::count(parts, MappedPart::Kind::Kept, &MappedPart::kind) > 0;
}

bool MappedTensor::is_dequantized() const {
  return std::ranges::any_of(parts, [](const auto& part) { return part.scaling.has_value(); });
}

MappedTensor concatenate(const std::vector<MappedTensor>& tensors, std::int64_t axis) {
  const MappedTensor& first = first_of("concatenate", tensors);
  const std::size_t along = axis_among("concatenate", first, axis, first.shape.size());
  MappedTensor joined{.shape = first.shape};
  joined.shape[along] = 0;
  for (const MappedTensor& tensor : tensors) {
    Dims expected = first.shape;
    if (tensor.shape.size() == expected.size()) expected[along] = tensor.shape[along];
    if (tensor.shape != expected) {
      fail_to_map("join", tensor, "it does not fit beside ", in_quotes(first.label), " of shape ",
                  shape_text(first.shape));
    }
    Dims offsets(expected.size());
    offsets[along] = std::exchange(joined.shape[along], joined.shape[along] + expected[along]);
    require_valid(joined.shape);
    place(joined, offsets, tensor);
  }
  return joined;
}

MappedTensor stack(const std::vector<MappedTensor>& tensors, std::int64_t axis) {
  const MappedTensor& first = first_of("stack", tensors);
  const std::size_t along = axis_among("stack", first, axis, first.shape.size() + 1);
  std::vector<MappedTensor> layers;
  for (const MappedTensor& tensor : tensors) {
    if (tensor.shape != first.shape) {
      fail_to_map("join", tensor, in_quotes(first.label), " has the shape ",
                  shape_text(first.shape));
    }
    layers.push_back(tensor.reshape(with_axis(first.shape, along, 1)));
  }
  return concatenate(layers, static_cast<std::int64_t>(along));
}

MappedTensor interleave(const std::vector<MappedTensor>& tensors, std::int64_t axis) {
  const MappedTensor& first = first_of("interleave", tensors);
  const std::size_t along = axis_among("interleave", first, axis, first.shape.size());
  const MappedTensor stacked = stack(tensors, static_cast<std::int64_t>(along + 1));
  Dims shape = first.shape;
  shape[along] *= std::ssize(tensors);
  return stacked.reshape(shape);
}

MappedTensor assemble(const Dims& shape, const std::vector<std::pair<Dims, MappedTensor>>& pieces) {
  require_valid(shape);
  MappedTensor whole{.shape = shape};
  std::vector<Box> boxes;
  for (const auto& [offsets, piece] : pieces) {
    const Box box{.offsets = offsets, .sizes = piece.shape};
    if (offsets.size() != piece.shape.size() || !lies_within(box, shape)) {
      fail_to_map("place", piece, "at ", shape_text(offsets), " it does not lie within the shape ",
                  shape_text(shape));
    }
    if (!box.empty()) boxes.push_back(box);
    place(whole, offsets, piece);
  }
  if (Box::whole(shape).empty()) return whole;
  if (const auto fault = find_tiling_fault(Box::whole(shape), boxes)) {
    const bool is_gap = fault->kind == TilingFault::Kind::Gap;
    whole.fault = concat(is_gap ? "a gap at " : "an overlap at ", box_text(fault->where));
  }
  return whole;
}

}  // namespace shardkeep
