// The options of one save.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/limits.h"
#include "base/workers.h"
#include "manifest/manifest.h"
#include "save/plan/plan_cache.h"
#include "save/plan/stable_arrays.h"
#include "state/policy.h"
#include "store/mount.h"

namespace shardkeep {

/// Each rank uses its own `memory`, `plans`, `threads` and `machine`. The other fields shape the
/// checkpoint, and rank 0's values of them apply.
struct SaveOptions {
  /// Bytes of host memory for buffers and for staging. A snapshot comes on top.
  std::int64_t memory = limits::kDefaultMemory;
  Policy policy = Policy::native();
  /// See MergeOptions::is_deduplicated.
  bool is_deduplicated = false;
  /// The plans of earlier saves, which the caller keeps between them. If null, each is made afresh.
  std::shared_ptr<PlanCache> plans = {};

  /// What a Manager has passed to SaveJob::plan(). Without it, no array is stable.
  std::optional<Stability> stability = {};

  /// With 2, each data file in a private directory also goes to another host.
  int copies = 1;
  // The manifest stores these two, in fields of the same names.
  bool is_converted = false;
  std::optional<StorageMeta> storage_meta = {};

  // Tests lower these sizes, to meet every boundary with little data.
  /// Larger shards are split into several pieces.
  std::int64_t piece_bytes = limits::kPieceBytes;
  /// The bytes that one checksum covers.
  std::int64_t block_bytes = limits::kBlockBytes;
  /// Ranks get one more lane for each so many bytes that the busiest of them writes.
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;

  /// How many threads the ranks of this host can keep busy together.
  int threads = usable_threads();
  /// A name that is equal on the ranks of one host.
  std::string machine = machine_identity();
};

}  // namespace shardkeep
