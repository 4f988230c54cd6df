// The descriptions of all ranks, decoded on rank 0.
#pragma once

#include <vector>

#include "manifest/manifest.h"
#include "save/plan/chunk_grid.h"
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
  std::vector<AxisShares> shares;
  std::vector<BoxPatterns> patterns;
  /// For each rank, the positions of its AxisShares and its BoxPatterns.
  std::vector<std::pair<int, int>> boxes_of;

  [[nodiscard]] int world_size() const { return static_cast<int>(boxes_of.size()); }
  /// Returns what a rank says of one of its box lists.
  [[nodiscard]] HeldPatterns held_by(int rank, int box_list) const {
    return {.rank = rank,
            .patterns = &patterns[boxes_of[rank].second].at(box_list),
            .shares = &shares[boxes_of[rank].first]};
  }

  /// Decodes what describe() returned on each rank.
  static GatheredState of(const DedupGather& descriptions);
};

}  // namespace shardkeep
