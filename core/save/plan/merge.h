// Joins what all ranks hold into one manifest.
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
  std::int64_t piece_bytes = limits::kPieceBytes;
  Policy policy = Policy::native();
  /// Each rank passes only what it writes, so its keys do not tell what is its own.
  bool is_deduplicated = false;
};

/// The number of some SectionHashes in the census, and of an array in those.
using ValueSource = std::pair<int, int>;

/// A rank whose devices hold one box with different bytes has several copies of a tensor. Copy `n`
/// has, of each box, the distinct contents number `n`, or the first if there are not so many.
/// This says that a rank writes another copy than its first to an array of the plan.
struct LocalCopy {
  int array = 0;
  int rank = 0;
  int copy = 0;

  static auto fields(auto& self) { return std::tie(self.array, self.rank, self.copy); }
};

struct Merged {
  /// Its tree, arrays, layouts and groups.
  Manifest manifest;
  /// The nodes that have versions although that was not declared.
  std::vector<int> differing;
  /// For each value in turn, the one whose size it has.
  std::vector<ValueSource> value_sources;
  std::vector<LocalCopy> local_copies;
  /// Whether some shard that several ranks hold came without a fingerprint.
  bool has_unproved_replicas = false;
};

/// Equal boxes become one piece, whoever holds them and however often, unless their fingerprints
/// differ: then the tensor has versions. Throws if the ranks disagree on a tensor's shape or dtype,
/// or their shards leave a gap or overlap.
Merged merge_states(const GatheredState& gathered, const MergeOptions& options);

}  // namespace shardkeep
