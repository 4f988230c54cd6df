// What all ranks hold, as rank 0 knows it. What several have in common is there once.
#pragma once

#include <vector>

#include "format/manifest.h"
#include "plan/outline.h"

namespace shardkeep {

struct Census {
  struct Section {
    Outline outline;
    Ranks ranks = {};
    /// Numbers of Contents: that of each of these ranks, and all of them once.
    std::vector<int> contents = {};
    std::vector<int> distinct_contents = {};

    [[nodiscard]] int contents_of(int rank) const;
  };

  /// By their lowest rank, and then in that rank's order.
  std::vector<Section> sections;
  std::vector<Contents> contents;
  std::vector<Cuts> cuts;
  /// For each rank.
  std::vector<int> cuts_of;

  /// From what describe() gave on each rank.
  static Census of(const Pool& descriptions);
};

}  // namespace shardkeep
