#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/staging.h"
#include "group/session.h"
#include "plan/merge.h"
#include "store/store.h"

namespace shardkeep {

struct SaveOptions {
  std::int64_t memory = limits::kDefaultMemory;
  /// Compare large replicas byte for byte, not by a sample.
  bool compare_in_full = false;
  /// As stock DCP: replicas that differ do not fail the save. They get a warning.
  bool lenient = false;
  /// See MergeOptions.
  bool is_deduplicated = false;

  // Tests shrink these, to meet every boundary with little data. Rank 0's apply.
  std::int64_t piece_bytes = limits::kPieceBytes;
  std::int64_t block_bytes = limits::kBlockBytes;
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;
  int threads = usable_threads();
};

struct SaveResult {
  /// As planned: it lacks the sizes and checksums of the files.
  std::shared_ptr<const Manifest> plan;
  /// The same on all ranks.
  std::vector<std::string> warnings;
};

/// Collective, within a started session. When it returns, the checkpoint is whole and durable.
/// `store` must outlive the session, which may use it to take back a failed save.
SaveResult save(Session& session, Store& store, const State& state, Stager* stager,
                const SaveOptions& options);

}  // namespace shardkeep
