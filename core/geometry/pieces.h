#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

/// The boxes that a tensor is cut into, numbered in ascending order. Where they form a grid only
/// its cuts are held, so that a rank finds its own among thousands without looking at the others.
class Pieces {
 public:
  Pieces() = default;
  /// `boxes` ascend, lie within `shape`, and are not empty.
  static Pieces of(const Dims& shape, std::vector<Box> boxes);
  /// `cuts` has, for each axis, where the cells start: from 0 upwards, and within `shape`.
  static Pieces grid(const Dims& shape, std::vector<Dims> cuts);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] Box operator[](int piece) const;
  [[nodiscard]] std::int64_t elements(int piece) const;
  [[nodiscard]] std::vector<Box> boxes() const;
  /// Those that have elements in `box`, in ascending order.
  [[nodiscard]] std::vector<int> within(const Box& box) const;

  /// The cells of a grid hold each element of the shape exactly once.
  [[nodiscard]] bool is_grid() const { return size_ > 0 && boxes_.empty(); }
  [[nodiscard]] std::vector<Dims> cuts() const;

  auto operator<=>(const Pieces&) const = default;

 private:
  /// Visits the axes of a grid's cell from the last, each with where the cell starts and ends.
  void for_each_axis(int piece, auto visit) const;

  int size_ = 0;
  std::vector<Dims> edges_;  // of a grid: the cuts of each axis, and its end
  std::vector<Box> boxes_;   // otherwise
  std::int64_t most_rows_ = 0;
};

}  // namespace shardkeep
