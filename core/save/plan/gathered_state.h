// The descriptions of all ranks, decoded on rank 0.
#pragma once

#include <vector>

#include "manifest/manifest.h"
#include "save/plan/description.h"

namespace shardkeep {

/// What all ranks hold. A part that several have in common is stored once, and known by its
/// position.
struct GatheredState {
  /// A section of the tree, with the ranks that have exactly this one.
  struct Section {
    TreeSection tree;
    Ranks ranks = {};
    /// For each of `ranks`, the position of its SectionHashes in GatheredState::hashes.
    std::vector<int> hashes = {};
    /// The same positions, each once.
    std::vector<int> distinct_hashes = {};

    /// Returns the entry of `hashes` for a rank, which must be among `ranks`.
    [[nodiscard]] int hashes_of(int rank) const;
  };

  /// The sections are sorted by their lowest rank, and then lie in that rank's order.
  std::vector<Section> sections;
  std::vector<SectionHashes> hashes;
  std::vector<LocalBoxes> local_boxes;
  /// For each rank, the position of its LocalBoxes.
  std::vector<int> local_boxes_of;

  /// Decodes what describe() returned on each rank.
  static GatheredState of(const DedupGather& descriptions);
};

}  // namespace shardkeep
