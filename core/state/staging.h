// Arrays on a device pass through host memory a few at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/fingerprint.h"
#include "base/workers.h"
#include "state/state.h"

namespace shardkeep {

/// As much of an array as is in host memory at one time.
struct StagedSlice {
  int array = 0;
  /// The shard that the one view is a part of, or kNone if the views are all the shards.
  int shard = kNone;
  std::vector<View> views;
  /// Zero if the array lies in host memory anyway.
  std::int64_t staged_bytes = 0;

  static StagedSlice whole(int number, const LocalArray& array);
  static StagedSlice of_box(int number, const LocalArray& array, int shard, const Box& box);
};

/// A box of a shard on a device, and where it goes in a snapshot.
struct Extract {
  int array = 0;
  int shard = 0;
  Box box;
  std::int64_t offset = 0;
  /// If so, the copy need only be started.
  bool may_be_deferred = false;
};

/// The adapter's side of that. It is called on the caller's thread.
class Stager {
 public:
  virtual ~Stager() = default;

  /// Gives the views addresses in host memory. For a save, it fills them. No more than two batches
  /// are staged at once, and never more than `peak_bytes` together.
  virtual void stage(const std::vector<StagedSlice*>& batch, std::int64_t peak_bytes) = 0;

  /// Frees the oldest batch. For a load, it first copies it to the device. Not called after a
  /// failure.
  virtual void release(const std::vector<StagedSlice*>& batch) = 0;

  /// The first level of the fingerprint, computed on the device: for each of these arrays and each
  /// of its shards in turn, the sums of all blocks of its elements in row-major order.
  virtual std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) = 0;

  /// Memory for a snapshot, on a page boundary. It must last until the save has ended.
  virtual std::byte* reserve(std::int64_t bytes) = 0;

  /// Packs boxes of sliceable arrays into that memory.
  virtual void extract(const std::vector<Extract>& extracts) = 0;
};

/// How much of `budget` to stage in. Allocators of pinned memory round up to a power of two.
std::int64_t staging_bytes(std::int64_t budget);

/// Cuts a list of slices into batches that fit a memory budget, and stages each in its turn.
class Batches {
 public:
  /// Positions [begin, end) in the list.
  struct Batch {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::int64_t bytes = 0;
  };

  /// A batch is as large as `batch_bytes` allows, but has at least one slice. There is always one
  /// batch, even for an empty list. `stager` may be null if all arrays lie in host memory.
  Batches(std::vector<StagedSlice>& slices, Stager* stager, std::int64_t batch_bytes);

  [[nodiscard]] const std::vector<Batch>& all() const { return batches_; }
  void stage(const Batch& batch);
  void release(const Batch& batch);

  /// Runs the Workers that `start` returns for each batch. Meanwhile it stages the next batch, if
  /// both fit in twice `batch_bytes`.
  void run(const std::function<std::unique_ptr<Workers>(const Batch&)>& start, const Poll& poll);

 private:
  [[nodiscard]] std::vector<StagedSlice*> on_device(const Batch& batch) const;
  /// The bytes of a batch and the next, or zero if they are not staged together.
  [[nodiscard]] std::int64_t with_next(std::size_t batch) const;

  std::vector<StagedSlice>* slices_;
  Stager* stager_;
  std::int64_t batch_bytes_;
  std::vector<Batch> batches_;
  std::int64_t peak_bytes_ = 0;
  std::int64_t untrimmed_bytes_ = 0;
};

}  // namespace shardkeep
