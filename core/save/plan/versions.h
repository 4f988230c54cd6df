// Sorts the replicas of one tensor into versions, where they differ.
//
// A version is a whole tensor. It has every shard of the ranks that it goes back to, just as they
// hold it. Any shard that none of them holds is lent by that shard's lowest holder.
//
// The n-th holders of all shards make up the n-th replica, as along an axis of a device mesh. The
// ranks of a replica stay together, so that no version is a blend of replicas. For example, let
// ranks 0 and 2 hold the top half of a tensor, and ranks 1 and 3 the bottom half. If rank 2 differs
// from rank 0, there is one version for ranks 0 and 1, and another for ranks 2 and 3.
#pragma once

#include <vector>

#include "save/plan/description.h"
#include "save/plan/layout.h"

namespace shardkeep {

/// What one rank holds of the tensor. The pointers lead into the GatheredState.
struct TensorHolder {
  int rank = 0;
  std::vector<Box> boxes;
  /// A box without a fingerprint is equal on all ranks that hold it.
  const BoxFingerprints* fingerprints = nullptr;
  /// The size of each box's pickle. Null unless some boxes are tensor subclasses.
  const Dims* opaque_bytes = nullptr;
};

struct TensorVersion {
  /// The ranks that get this version back.
  Ranks ranks;
  /// The ranks that are here with a local replica other than their first, each with its
  /// LocalReplica::index.
  std::vector<std::pair<int, int>> later_replicas;
  /// Each box of the version, with every rank that can write it.
  std::vector<HeldBox> held;
  OpaqueBoxes opaque;
};

/// Returns the versions, of which the first is the lowest rank's. `holders` must be in the order of
/// their ranks, and must outlive the versions, which point to their boxes.
std::vector<TensorVersion> split_into_versions(const std::vector<TensorHolder>& holders);

}  // namespace shardkeep
