// The boxes that one rank holds, in a form that is nearly the same on all ranks.
//
// Frameworks shard an axis as torch.chunk does: into a number of equal chunks, of which the last
// may be short or empty. So a rank whose state has a thousand shapes mostly holds "chunk 5 of 512"
// of them all. It says that once, in its AxisShares, and its BoxPatterns say for each shape which
// share each axis has. The patterns are alike on most ranks, so they travel and are decoded once.
//
// A rank is not told how it was sharded. It tries shares, and keeps one only if it gives exactly
// the box that the rank holds. Any other range is written out, so the form is exact for all boxes.
#pragma once

#include <compare>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

/// The part of an axis that a rank holds: a numbered chunk, or a range that is written out.
struct AxisShare {
  /// The number of chunks that the axis is cut into, or 0 for a range.
  std::int64_t chunks = 1;
  /// The chunk's number, or the range's offset.
  std::int64_t first = 0;
  /// The range's size.
  std::int64_t size = 0;

  /// Returns the offset and the size that the share has on an axis of this length.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> range_on(std::int64_t length) const;

  auto operator<=>(const AxisShare&) const = default;
  static auto fields(auto& self) { return std::tie(self.chunks, self.first, self.size); }
};

/// A rank's distinct shares. The first is always kWholeAxis.
using AxisShares = std::vector<AxisShare>;
/// The position of the share that is all of an axis.
inline constexpr int kWholeAxis = 0;

/// One box: for each axis, a position in the rank's AxisShares.
using BoxPattern = std::vector<int>;
/// The boxes that a rank holds of one tensor. A pattern may give an empty box, which is no box.
using PatternList = std::vector<BoxPattern>;
/// A PatternList for each of a rank's box lists.
using BoxPatterns = std::vector<PatternList>;

/// A shape, and the distinct, non-empty boxes that a rank holds of it, in ascending order. Tensors
/// that are alike in both share one list.
struct BoxList {
  Dims shape;
  std::vector<Box> boxes;

  auto operator<=>(const BoxList&) const = default;
};

/// All box lists of a rank.
struct LocalBoxes {
  AxisShares shares;
  BoxPatterns patterns;

  /// Returns the compact form of these lists. `world_size` only guides the search for shares.
  static LocalBoxes of(const std::vector<BoxList>& lists, int world_size);
};

/// The reverse of LocalBoxes::of() for one list: returns its BoxList::boxes.
std::vector<Box> expand_boxes(const PatternList& patterns, const AxisShares& shares,
                              const Dims& shape);

}  // namespace shardkeep
