// The pieces that one rank has to write in a save, and where their bytes lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "manifest/manifest.h"
#include "save/plan/merge.h"
#include "state/staging.h"

namespace shardkeep {

/// One piece that this rank writes.
struct PieceWrite {
  PieceId id;
  /// Which of this rank's data files it goes to.
  int lane;
  /// Which shard of the state's array contains it.
  int shard;
};

struct WriteTaskOptions {
  int rank = 0;
  StagingBudget staging = {};
};

/// A rank's writes in the order of its files, grouped by the slice that must be staged for them.
struct WriteTasks {
  std::vector<StagedSlice> slices = {};
  std::vector<std::vector<PieceWrite>> writes_by_slice = {};
  StagingBudget staging = {};

  /// Lists what `plan` has a rank write. `fingerprints` must be those that the plan was made with,
  /// and `local_replicas` the plan's. Throws if the rank does not hold what it is to write.
  static WriteTasks list(const Manifest& plan, const State& state, const Fingerprints& fingerprints,
                         const std::vector<LocalReplica>& local_replicas,
                         const WriteTaskOptions& options);

  /// Just the writes to these data files.
  [[nodiscard]] WriteTasks for_files(const Manifest& plan, const std::vector<int>& files) const;

  /// Orders the slices on a device so that each batch has work for all `lanes`, and cuts pieces
  /// into runs of rows for that. A write then stands for the run that its slice has. Each lane's
  /// writes stay in their order.
  void spread_over_lanes(const Manifest& plan, int lanes);

  /// Appends a slice, unless it has no writes.
  void add(StagedSlice slice, std::vector<PieceWrite> writes);

  /// Which of a slice's views one of its writes reads.
  [[nodiscard]] std::size_t view_of(std::size_t slice, const PieceWrite& write) const {
    return slices[slice].shard == kNone ? write.shard : 0;
  }
  /// The view that one of a slice's writes reads. It has an address only while the slice is staged.
  [[nodiscard]] const View& source_of(std::size_t slice, const PieceWrite& write) const {
    return slices[slice].views[view_of(slice, write)];
  }
};

}  // namespace shardkeep
