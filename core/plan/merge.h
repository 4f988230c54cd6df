// Joins what all ranks hold into one manifest.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/limits.h"
#include "format/manifest.h"
#include "plan/census.h"

namespace shardkeep {

struct MergeOptions {
  std::int64_t piece_bytes = limits::kPieceBytes;
  /// Keep whole tensors per rank, instead of failing, if they are large and differ, or differ in
  /// shape or dtype.
  bool lenient = false;
  /// Each rank passes only what it writes, so its keys do not tell what is its own.
  bool is_deduplicated = false;
};

/// The number of some Contents in the census, and of an array in those.
using ValueSource = std::pair<int, int>;

struct Merged {
  /// Its tree, arrays, layouts and groups.
  Manifest manifest;
  /// The keys that are stored per rank although that was not declared.
  std::vector<std::string> differing;
  /// For each value in turn, the one whose size it has.
  std::vector<ValueSource> value_sources;
};

/// Equal boxes become one piece, whoever holds them and however often. Throws if the ranks
/// disagree on a tensor, or their shards leave a gap or overlap.
Merged merge_states(const Census& census, const MergeOptions& options);

/// For each array of the manifest, the array of `rank`'s state that has its data, or kNone.
/// Throws unless the manifest has every leaf of the state as it was declared.
std::vector<int> find_sources(const State& state, const Manifest& manifest, int rank);

}  // namespace shardkeep
