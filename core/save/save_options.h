#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/limits.h"
#include "base/workers.h"
#include "save/plan/plan_cache.h"
#include "store/mount.h"

namespace shardkeep {

struct SaveOptions {
  std::int64_t memory = limits::kDefaultMemory;
  Policy policy = Policy::native();
  /// See MergeOptions.
  bool is_deduplicated = false;
  std::shared_ptr<PlanCache> plans = {};

  // Of these three, rank 0's apply.
  int copies = 1;
  bool is_converted = false;
  std::optional<StorageMeta> storage_meta = {};

  // Tests set these, to meet every boundary with little data, and to stand for many machines.
  std::int64_t piece_bytes = limits::kPieceBytes;
  std::int64_t block_bytes = limits::kBlockBytes;
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;
  int threads = usable_threads();
  std::string machine = machine_identity();
};

}  // namespace shardkeep
