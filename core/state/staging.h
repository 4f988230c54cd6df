// Staging: arrays on a device pass through host memory in batches that fit a budget, so that a save
// or a load never needs room for the whole state.
#pragma once

#include <cstddef>
#include <cstdint>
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

  static StagedSlice whole(int number, const LocalArray& array);
  /// Requires an array that is sliceable, and a box within that shard.
  static StagedSlice of_box(int number, const LocalArray& array, int shard, const Box& box);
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

/// The seam through which a framework's adapter moves arrays between a device and the host. The
/// core calls it only on the thread that has called the core. Any exception fails the call.
class Stager {
 public:
  virtual ~Stager() = default;

  /// Gives the slices' views addresses in host memory and, in a save, fills them. No more than two
  /// batches are staged at once, and never more than `peak_bytes` together.
  virtual void stage(const std::vector<StagedSlice*>& batch, std::int64_t peak_bytes) = 0;

  /// Frees the oldest staged batch, which a load first copies to the device. The core does not call
  /// this after a failure.
  virtual void release(const std::vector<StagedSlice*>& batch) = 0;

  /// Computes the first level of the fingerprint on the device. Returns, for each of these arrays
  /// and each of its shards in turn, the sums of all blocks of its elements in row-major order.
  virtual std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) = 0;

  /// Returns memory for a snapshot, on a page boundary, which must last until the save has ended.
  virtual std::byte* reserve(std::int64_t bytes) = 0;

  /// Packs boxes of sliceable arrays into the memory from reserve().
  virtual void extract(const std::vector<Extract>& extracts) = 0;
};

/// Returns how much of `budget` to stage in: the largest power of two that fits, because allocators
/// of pinned memory round each request up to one.
std::int64_t staging_bytes(std::int64_t budget);

/// Cuts a list of slices into batches that fit a memory budget, and stages each in its turn.
///
/// A load takes one batch at a time, with stage() and release(). A save uses double buffering: the
/// calling thread stages the next batch while workers consume the current one.
///
///     while (const Batches::Batch* batch = batches.next(poll)) {
///       Workers workers(...);  // these read *batch
///       batches.stage_ahead();
///       workers.wait(poll);
///     }
class Batches {
 public:
  /// The slices at positions [begin, end) of the list, which take `bytes` while staged.
  struct Batch {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::int64_t bytes = 0;
  };

  /// A batch is as large as `batch_bytes` allows, but has at least one slice. There is always one
  /// batch, even for an empty list. `slices` must outlive this object. `stager` may be null if all
  /// arrays lie in host memory.
  Batches(std::vector<StagedSlice>& slices, Stager* stager, std::int64_t batch_bytes);

  [[nodiscard]] const std::vector<Batch>& all() const { return batches_; }
  void stage(const Batch& batch);
  void release(const Batch& batch);

  /// Releases the current batch, and returns the next one, staged. Returns null after the last.
  const Batch* next(const Poll& poll);
  /// Stages the batch after the current one, if the two fit in twice `batch_bytes`.
  void stage_ahead();

 private:
  [[nodiscard]] std::vector<StagedSlice*> on_device(const Batch& batch) const;
  /// Returns the bytes of a batch and the next, or zero if they cannot be staged together.
  [[nodiscard]] std::int64_t with_next(std::size_t batch) const;

  std::vector<StagedSlice>* slices_;
  Stager* stager_;
  std::int64_t batch_bytes_;
  std::vector<Batch> batches_;
  std::int64_t peak_bytes_ = 0;
  /// The bytes released since freed memory was last returned to the system.
  std::int64_t untrimmed_bytes_ = 0;
  /// The position of the batch that next() will return, and whether stage_ahead() has staged it.
  std::size_t next_ = 0;
  bool is_next_staged_ = false;
};

}  // namespace shardkeep
