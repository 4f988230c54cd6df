// The list of boxes that one tensor is stored as.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "base/run_list.h"
#include "geometry/box.h"

namespace shardkeep {

/// The boxes that a tensor is cut into, numbered in ascending order of their offsets. Boxes that
/// form a grid are held as just the cuts along each axis, so that a rank finds the ones that it
/// wants by binary search, without looking at the thousands of others.
class Pieces {
 public:
  Pieces() = default;
  /// Makes a grid if the boxes form one. They must ascend, lie within `shape`, and not be empty.
  static Pieces of(const Dims& shape, std::vector<Box> boxes);
  /// Makes a grid. `cuts` has, for each axis, where the cells start: from 0 up, within `shape`.
  static Pieces grid(const Dims& shape, std::vector<RunList> cuts);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] Box operator[](int piece) const;
  [[nodiscard]] std::int64_t elements(int piece) const;
  /// The elements of the largest piece, or 0 if there is none.
  [[nodiscard]] std::int64_t most_elements() const;
  /// The elements of each piece in turn.
  [[nodiscard]] RunList element_counts() const;
  [[nodiscard]] std::vector<Box> boxes() const;
  /// The numbers of the pieces that have elements in `box`, in ascending order.
  [[nodiscard]] std::vector<int> within(const Box& box) const;

  /// Whether the pieces form a grid, which proves that they hold each element exactly once.
  [[nodiscard]] bool is_grid() const { return size_ > 0 && boxes_.empty(); }
  /// For each axis of a grid, where its cells start.
  [[nodiscard]] std::vector<RunList> cuts() const;

  auto operator<=>(const Pieces&) const = default;

 private:
  /// Visits the axes of a grid's cell from the last, each with where the cell starts and ends.
  void for_each_axis(int piece, auto visit) const;

  int size_ = 0;
  std::vector<RunList> edges_;  // of a grid: the cuts of each axis, and its end
  std::vector<Box> boxes_;      // otherwise
  /// The largest size of any of `boxes_` on axis 0, which bounds the search in within().
  std::int64_t most_rows_ = 0;
};

}  // namespace shardkeep
