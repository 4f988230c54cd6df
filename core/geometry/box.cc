// Arithmetic on boxes.
#include "geometry/box.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {

std::int64_t Box::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) count *= size;
  return count;
}

bool Box::contains(const Box& other) const {
  for (std::size_t axis = 0; axis < axes(); ++axis) {
    if (other.offsets[axis] < offsets[axis] || other.end(axis) > end(axis)) return false;
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  const auto low = [&](std::size_t axis) { return std::max(a.offsets[axis], b.offsets[axis]); };
  const auto high = [&](std::size_t axis) { return std::min(a.end(axis), b.end(axis)); };
  for (std::size_t axis = 0; axis < a.axes(); ++axis) {
    if (low(axis) >= high(axis)) return std::nullopt;
  }
  Box common = a;
  for (std::size_t axis = 0; axis < a.axes(); ++axis) {
    common.offsets[axis] = low(axis);
    common.sizes[axis] = high(axis) - low(axis);
  }
  return common;
}

bool is_valid_shape(const Dims& shape) {
  constexpr std::int64_t kWidestElement = 16;
  std::int64_t room = limits::kTensorBytes / kWidestElement;
  for (const std::int64_t size : shape) {
    if (size < 0 || size > room) return false;
    room /= std::max<std::int64_t>(size, 1);
  }
  return shape.size() <= limits::kDimensions;
}

bool lies_within(const Box& box, const Dims& shape) {
  if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.offsets[axis] < 0 || box.sizes[axis] < 0 ||
        box.sizes[axis] > shape[axis] - box.offsets[axis]) {
      return false;
    }
  }
  return true;
}

void for_each_box_in_range(const Box& box, std::int64_t begin, std::int64_t end,
                           const std::function<void(const Box&, std::int64_t)>& visit) {
  if (begin == 0 && end == box.elements()) {
    visit(box, 0);
    return;
  }
  Box part = box;
  for (std::int64_t at = begin; at < end; at += part.elements()) {
    // Inner axes are taken whole while they can be; the first that cannot limits the box.
    bool inner_axes_whole = true;
    std::int64_t step = 1;
    for (std::size_t axis = box.axes(); axis-- > 0; step *= box.sizes[axis]) {
      const std::int64_t index = at / step % box.sizes[axis];
      const std::int64_t fits = std::min(box.sizes[axis] - index, (end - at) / step);
      part.offsets[axis] = box.offsets[axis] + index;
      part.sizes[axis] = inner_axes_whole ? fits : 1;
      inner_axes_whole = inner_axes_whole && fits == box.sizes[axis];
    }
    visit(part, at);
  }
}

std::vector<Box> split(const Box& box, std::int64_t max_elements) {
  if (box.elements() <= max_elements) return {box};
  std::size_t axis = 0;
  while (box.sizes[axis] == 1) ++axis;
  const std::int64_t rows = box.sizes[axis];
  const std::int64_t max_rows = std::max<std::int64_t>(max_elements / (box.elements() / rows), 1);
  const std::int64_t step = ceil_div(rows, ceil_div(rows, max_rows));
  std::vector<Box> parts;
  for (std::int64_t row = 0; row < rows; row += step) {
    Box slab = box;
    slab.offsets[axis] += row;
    slab.sizes[axis] = std::min(step, rows - row);
    for (Box& part : split(slab, max_elements)) parts.push_back(std::move(part));
  }
  return parts;
}

std::string shape_text(const Dims& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat("(", text, shape.size() == 1 ? ",)" : ")");
}

std::string box_text(const Box& box) {
  std::string text;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    text += concat(axis == 0 ? "" : ", ", box.offsets[axis], ":", box.end(axis));
  }
  return "[" + text + "]";
}

}  // namespace shardkeep
