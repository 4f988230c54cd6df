// Boxes: rectangular parts of a tensor. Shards, pieces and the parts that a load wants are all
// boxes.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace shardkeep {

/// One number per axis: a shape, a position or strides.
using Dims = std::vector<std::int64_t>;

/// A rectangular part of a tensor, in the tensor's coordinates. With no axes it is one element.
struct Box {
  Dims offsets;
  Dims sizes;

  static Box whole(const Dims& shape) { return {.offsets = Dims(shape.size(), 0), .sizes = shape}; }

  [[nodiscard]] std::size_t axes() const { return sizes.size(); }
  [[nodiscard]] std::int64_t end(std::size_t axis) const { return offsets[axis] + sizes[axis]; }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] bool empty() const { return elements() == 0; }
  [[nodiscard]] bool contains(const Box& other) const;

  auto operator<=>(const Box&) const = default;
  static auto fields(auto& self) { return std::tie(self.offsets, self.sizes); }
};

/// The elements that lie in both boxes, if there are any. The boxes must have the same axes.
std::optional<Box> intersect(const Box& a, const Box& b);

/// Whether a tensor of this shape is within the limits, so that its size in bytes cannot overflow.
bool is_valid_shape(const Dims& shape);

/// Whether `box` lies within a tensor of this shape. The box may come from an unchecked file.
bool lies_within(const Box& box, const Dims& shape);

/// Visits, in order, the few boxes that make up elements [begin, end) of `box` in row-major order.
/// The second argument is the position in that order where the visited box starts.
void for_each_box_in_range(const Box& box, std::int64_t begin, std::int64_t end,
                           const std::function<void(const Box&, std::int64_t)>& visit);

/// Cuts `box` into near-equal boxes of at most `max_elements`, each contiguous in row-major order.
std::vector<Box> split(const Box& box, std::int64_t max_elements);

// For messages.
std::string shape_text(const Dims& shape);  // "(4, 2)"
std::string box_text(const Box& box);       // "[0:4, 1:2]"

}  // namespace shardkeep
