#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/limits.h"
#include "base/workers.h"
#include "plan/plan_cache.h"
#include "store/mount.h"

namespace shardkeep {

struct SaveOptions {
  std::int64_t memory = limits::kDefaultMemory;
  /// Compare large replicas byte for byte, not by a sample.
  bool compare_in_full = false;
  /// As stock DCP: replicas that differ do not fail the save. They get a warning.
  bool lenient = false;
  /// See MergeOptions.
  bool is_deduplicated = false;
  std::shared_ptr<PlanCache> plans = {};

  // Rank 0's apply, of these and the next.
  int copies = 1;
  std::optional<StepLabel> label = {};

  // Tests set these, to meet every boundary with little data, and to stand for many machines.
  std::int64_t piece_bytes = limits::kPieceBytes;
  std::int64_t block_bytes = limits::kBlockBytes;
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;
  int threads = usable_threads();
  std::string machine = machine_identity();
};

}  // namespace shardkeep
