// The state of each rank of a large training job. Its memory is never touched.
#pragma once

#include <string>
#include <vector>

#include "state/state.h"

namespace shardkeep::scale {

/// A job on a mesh of pipeline stages, replicas, FSDP shards and tensor-parallel ranks, the last
/// innermost. The model has the layers of a 405B Llama, as many as it takes to reach `tensors`.
struct Job {
  std::string name = {};
  int ranks = 1;
  int tensors = 1000;
  int stages = 1;
  int replicas = 1;
  int tensor_parallel = 1;
  /// Layers come in this many widths, each with shapes of its own.
  int widths = 1;
  /// Whether every weight has a shape of its own, on both axes.
  bool has_distinct_shapes = false;
  /// Values within a PerRank, which differ between all ranks.
  int per_rank_leaves = 0;
  /// Whether each rank also has a value under a key of its own, as torchtitan's loader does.
  bool has_own_key = false;
  /// The length of each row is divided by this, for a job whose data is really written.
  int narrowing = 1;

  [[nodiscard]] State state_of(int rank) const;
  [[nodiscard]] static std::string machine_of(int rank) {
    return std::to_string(rank / kRanksPerHost);
  }

  static constexpr int kRanksPerHost = 8;
};

}  // namespace shardkeep::scale
