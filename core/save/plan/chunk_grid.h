// The short cut for tensors whose ranks hold equal chunks of each axis, as on a device mesh. Which
// ranks hold which chunk is worked out once, and then serves every shape that is sharded that way.
// Without it, planning would handle a box for each rank and each distinct shape.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/run_list.h"
#include "manifest/manifest.h"
#include "save/plan/local_boxes.h"

namespace shardkeep {

/// What one rank says that it holds of a tensor. The pointers lead into the GatheredState.
struct HeldPatterns {
  int rank = 0;
  const PatternList* patterns = nullptr;
  const AxisShares* shares = nullptr;
};

/// A number of chunks for each axis, and the holder set of each cell of that grid.
class ChunkGrid {
 public:
  /// Returns the grid, or nothing unless most ranks cut each axis into the same number of chunks.
  /// `holder_set_of` returns the number of a set of ranks.
  static std::optional<ChunkGrid> of(const std::vector<HeldPatterns>& held, int world_size,
                                     const std::function<int(Ranks)>& holder_set_of);

  /// Returns the layout of a tensor with this shape, which has a piece for each non-empty cell.
  /// Returns nothing if the tensor is empty, if no rank holds one of those cells, or if a rank
  /// holds anything else.
  [[nodiscard]] std::optional<Layout> layout_for(const Dims& shape) const;

 private:
  Dims chunks_;
  /// By cell, in row-major order. A cell that no rank holds has kNone.
  RunList holders_;
  /// The ranks with a pattern that is no cell. A rank that holds only the short end of one tensor
  /// cannot tell how many chunks there are, and its pattern is empty on most other shapes.
  std::vector<HeldPatterns> misfits_;
};

}  // namespace shardkeep
