// Chooses the stable arrays of a plan: the tensors that are expected to be the same at the next
// save, such as a frozen base model. They get data files of their own, which a later step can then
// take over (save/file_reuse.h).
//
// The choice decides only which file a tensor goes to. A wrong one costs time, and never changes
// what is stored.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/limits.h"
#include "save/plan/merge.h"

namespace shardkeep {

/// What a manager's earlier saves have shown of which tensors change.
struct Stability {
  /// A smaller tensor is never stable. Only tests change this.
  std::int64_t least_bytes = limits::kLeastStableBytes;
  /// By name, whether a tensor is to be stable. For any other tensor, the state's form decides.
  std::map<std::string, bool> observed = {};

  /// A text that is equal for two objects only if they lead to the same plans.
  [[nodiscard]] std::string cache_key() const;
};

/// A tensor that is large enough to be stable.
struct TrackedArray {
  int array = 0;
  std::string name;
  std::int64_t bytes = 0;
};

/// The tensors of `least_bytes` or more, in the order of the tree.
std::vector<TrackedArray> list_tracked_arrays(const Manifest& manifest, std::int64_t least_bytes);

/// Whether so many stable bytes are enough of the `tracked` ones to be worth files of their own.
bool is_worth_separating(std::int64_t stable_bytes, const std::vector<TrackedArray>& tracked);

/// Moves the stable arrays to the front of the manifest's, and sets Manifest::stable_arrays. A data
/// file holds the numbers of its arrays, and this keeps those the same when other entries come or
/// go.
void separate_stable_arrays(MergeResult& merged, const Stability& stability);

}  // namespace shardkeep
