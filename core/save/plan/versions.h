// Sorts the replicas of one tensor into versions, where they differ.
//
// A version is a whole tensor. It has every shard of the ranks that it goes back to, just as they
// hold it. Any shard that none of them holds is the lowest holder's.
//
// The n-th holders of all shards make up the n-th replica, as along an axis of a device mesh. They
// stay together, so that no version is a blend of replicas.
#pragma once

#include <vector>

#include "save/plan/layout.h"
#include "save/plan/description.h"

namespace shardkeep {

/// What one rank holds of the tensor. It borrows from the census.
struct TensorHolder {
  int rank = 0;
  const std::vector<Box>* boxes = nullptr;
  /// A box without one is equal on all who hold it.
  const BoxFingerprints* fingerprints = nullptr;
  /// For each box. Null unless some are tensor subclasses.
  const Dims* opaque_bytes = nullptr;
};

struct TensorVersion {
  Ranks ranks;
  /// Those of the ranks whose devices differ from each other, each with the number of the copy that
  /// is in this version. See LocalCopy. Copy 0 is not listed.
  std::vector<std::pair<int, int>> later_copies;
  /// Who can write each box.
  std::vector<HeldBox> held;
  OpaqueBoxes opaque;
};

/// `holders` are in the order of their ranks. The first version is the lowest rank's.
std::vector<TensorVersion> split_into_versions(const std::vector<TensorHolder>& holders);

}  // namespace shardkeep
