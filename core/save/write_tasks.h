// What one rank has to write in a save, and where that lies.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "save/plan/merge.h"
#include "state/staging.h"

namespace shardkeep {

/// What this rank does with one of its arrays, or with one slice of it.
struct SliceWrites {
  struct Write {
    PieceId id;
    int lane;
    int shard;
  };
  std::vector<Write> writes;
};

struct WriteTaskOptions {
  int rank = 0;
  std::int64_t batch_bytes = 0;
};

/// Portions in the order in which they are written, and the duty for each.
class WriteTasks {
 public:
  /// Is given the batch, its own number, and Workers::Context::cancelled.
  using Task = std::function<void(const Batches::Batch&, std::size_t, const std::atomic<bool>&)>;

  WriteTasks() = default;
  /// `prints` are those that the plan was made with, and `copies` are the plan's.
  WriteTasks(const Manifest& manifest, const State& state, const Fingerprints& prints,
             const std::vector<LocalCopy>& copies, const WriteTaskOptions& options);

  /// Leaves out a slice with nothing to do.
  void add(StagedSlice slice, SliceWrites duty);
  void drop_idle();

  [[nodiscard]] const View& view(std::size_t slice, int shard) const {
    return slices[slice].views[slices[slice].shard == kNone ? shard : 0];
  }

  /// Stages the slices in batches. For each batch it runs `tasks` tasks, each on a thread of its
  /// own.
  void run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll);

  std::vector<StagedSlice> slices;
  std::vector<SliceWrites> writes_by_slice;

 private:
  WriteTaskOptions options_;
};

}  // namespace shardkeep
