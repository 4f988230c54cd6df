// What all ranks hold, as rank 0 knows it. What several have in common is there once.
#pragma once

#include <vector>

#include "manifest/manifest.h"
#include "save/plan/description.h"

namespace shardkeep {

struct GatheredState {
  struct Section {
    TreeSection outline;
    Ranks ranks = {};
    /// Numbers of SectionHashes: that of each of these ranks, and all of them once.
    std::vector<int> contents = {};
    std::vector<int> distinct_contents = {};

    [[nodiscard]] int contents_of(int rank) const;
  };

  /// By their lowest rank, and then in that rank's order.
  std::vector<Section> sections;
  std::vector<SectionHashes> contents;
  std::vector<LocalBoxes> cuts;
  /// For each rank.
  std::vector<int> cuts_of;

  /// From what describe() gave on each rank.
  static GatheredState of(const DedupGather& descriptions);
};

}  // namespace shardkeep
