// Staging: arrays on a device pass through host memory in batches that fit a budget, so that a save
// or a load never needs room for the whole state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/fingerprint.h"
#include "base/poll.h"
#include "base/workers.h"
#include "state/state.h"

namespace shardkeep {

/// The unit of staging: all shards of one array, or one box of one shard.
struct StagedSlice {
  /// The array's position in the state.
  int array = 0;
  /// The shard that the one view is a part of, or kNone if the views are all the shards.
  int shard = kNone;
  std::vector<View> views = {};
  /// The host memory that the slice takes while it is staged. Zero if it lies there anyway.
  std::int64_t staged_bytes = 0;
  /// Whether its array is on a device, and any box of it can be staged by itself.
  bool is_sliceable = false;

  static StagedSlice whole(int number, const LocalArray& array);
  /// Requires an array that is sliceable, and a box within that shard.
  static StagedSlice of_box(int number, const DType& dtype, int shard, const Box& box);
};

/// A box of a shard on a device, and where it goes in a snapshot.
struct Extract {
  int array = 0;
  int shard = 0;
  Box box;
  /// The position in the memory from Stager::reserve(), in bytes.
  std::int64_t offset = 0;
  /// True if Stager::extract() may return when it has only started this copy.
  bool may_be_deferred = false;
};

/// Where a batch may lie, if a Stager keeps all batches in one ring buffer. Batches that are staged
/// at the same time do not overlap there.
struct RingPlace {
  std::int64_t offset = 0;
  /// The size of the ring, which is the same for all batches of a list.
  std::int64_t ring_bytes = 0;
};

/// The seam through which a framework's adapter moves arrays between a device and the host. The
/// core calls it only on the thread that has called the core. Any exception fails the call.
class Stager {
 public:
  virtual ~Stager() = default;

  /// Gives the slices' views addresses in host memory and, in a save, fills them.
  virtual void stage(const std::vector<StagedSlice*>& batch, const RingPlace& place) = 0;

  /// Frees the oldest staged batch, which a load first copies to the device. The core does not call
  /// this after a failure.
  virtual void release(const std::vector<StagedSlice*>& batch) = 0;

  /// Computes the first level of the fingerprint on the device. Returns, for each of these arrays
  /// and each of its shards in turn, the sums of all blocks of its elements in row-major order.
  virtual std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) = 0;

  /// Returns memory for a snapshot, on a page boundary, which must last until the save has ended.
  virtual std::byte* reserve(std::int64_t bytes) = 0;

  /// Packs boxes of sliceable arrays into the memory from reserve(). Copies that cannot go there
  /// directly may take `spare_bytes` of other host memory on their way.
  virtual void extract(const std::vector<Extract>& extracts, std::int64_t spare_bytes) = 0;
};

/// The host memory for staging, in bytes.
struct StagingBudget {
  /// What one batch takes, unless a single slice is larger.
  std::int64_t batch = 0;
  /// What all batches that are staged at once take, unless a single one is larger.
  std::int64_t total = 0;

  /// The total is the largest power of two that fits in `bytes`, because allocators of pinned
  /// memory round each request up to one. Several batches fit in it.
  static StagingBudget within(std::int64_t bytes);
};

/// Cuts a list of slices into batches that fit a memory budget, and stages each in its turn.
class Batches {
 public:
  /// The slices at positions [begin, end) of the list, which take `bytes` while staged.
  struct Batch {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::int64_t bytes = 0;
    /// See RingPlace.
    std::int64_t offset = 0;
  };

  /// A batch is as large as the budget allows, but has at least one slice. There is always one
  /// batch, even for an empty list. `slices` must outlive this object. `stager` may be null if all
  /// arrays lie in host memory.
  Batches(std::vector<StagedSlice>& slices, Stager* stager, const StagingBudget& budget);
  /// The same, for batches that the caller has chosen: `ends` has the end of each in the list.
  Batches(std::vector<StagedSlice>& slices, Stager* stager, const StagingBudget& budget,
          const std::vector<std::size_t>& ends);

  /// Passes all batches through a pipeline. This thread stages each and calls `start`, which adds
  /// the work on it to `queue`. It releases the oldest batch only when the next needs its room. So
  /// the queue's threads have several batches before them while this thread waits for the device.
  void run(TaskQueue& queue, const Poll& poll, const std::function<void(const Batch&)>& start);

  // For a caller that takes one batch at a time:

  [[nodiscard]] const std::vector<Batch>& all() const { return batches_; }
  void stage(const Batch& batch);
  void release(const Batch& batch);

 private:
  [[nodiscard]] std::vector<StagedSlice*> on_device(const Batch& batch) const;

  std::vector<StagedSlice>* slices_;
  Stager* stager_;
  std::vector<Batch> batches_;
  std::int64_t ring_bytes_ = 0;
  /// The bytes released since freed memory was last returned to the system.
  std::int64_t untrimmed_bytes_ = 0;
};

}  // namespace shardkeep
