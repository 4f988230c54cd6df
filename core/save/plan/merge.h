// Merges the trees of all ranks into one manifest, and cuts its tensors into pieces.
//
// Like all of this folder, it is pure: it makes no I/O and no rounds.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/limits.h"
#include "manifest/manifest.h"
#include "save/plan/gathered_state.h"
#include "state/policy.h"

namespace shardkeep {

struct MergeOptions {
  /// A larger shard is split into several pieces.
  std::int64_t piece_bytes = limits::kPieceBytes;
  Policy policy = Policy::native();
  /// True if a DCP planner has left each rank only the keys that it writes. A rank's keys then do
  /// not tell what it held, so every key is recorded as held by all ranks.
  bool is_deduplicated = false;
};

/// Where a value's size is found: a position in GatheredState::hashes, and an array within those.
using ValueSource = std::pair<int, int>;

/// Says that a rank writes one of its later local replicas, and not its first, to an array of the
/// plan.
///
/// A rank has several local replicas of a tensor if its devices hold one box with different bytes.
/// Of each box, local replica `n` has the n-th distinct contents in the order of the devices, or
/// the first if the box has too few.
struct LocalReplica {
  int array = 0;
  int rank = 0;
  int index = 0;

  static auto fields(auto& self) { return std::tie(self.array, self.rank, self.index); }
};

struct MergeResult {
  /// The tree, arrays, layouts and holder sets. No piece has a writer yet.
  Manifest manifest;
  /// The nodes to warn of: they have versions, although the caller did not say that they would.
  std::vector<int> differing;
  /// For each value of the manifest in turn, where its size came from.
  std::vector<ValueSource> value_sources;
  std::vector<LocalReplica> local_replicas;
  /// True if some shard that several ranks hold came without a fingerprint.
  bool has_uncompared_replicas = false;
};

/// Equal boxes become one piece, whoever holds them and however often, unless their fingerprints
/// differ: then the tensor has versions. Throws Mismatch if the ranks disagree on a tensor's shape
/// or dtype, or if their shards leave a gap or overlap.
MergeResult merge_states(const GatheredState& gathered, const MergeOptions& options);

}  // namespace shardkeep
