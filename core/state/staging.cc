// Cuts batches, gives them their places in the ring, and runs the pipeline.
#include "state/staging.h"

#include <malloc.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

/// The ends of batches that are each as large as `batch_bytes` allows.
std::vector<std::size_t> fill_batches(const std::vector<StagedSlice>& slices,
                                      std::int64_t batch_bytes) {
  std::vector<std::size_t> ends;
  std::int64_t filled = 0;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const std::int64_t bytes = slices[i].staged_bytes;
    if (bytes > 0 && filled > 0 && filled + bytes > batch_bytes) {
      ends.push_back(i);
      filled = 0;
    }
    filled += bytes;
  }
  ends.push_back(slices.size());
  return ends;
}

bool overlap_in_ring(const Batches::Batch& one, const Batches::Batch& other) {
  return std::max(one.offset, other.offset) <
         std::min(one.offset + one.bytes, other.offset + other.bytes);
}

}  // namespace

StagedSlice StagedSlice::whole(int number, const LocalArray& array) {
  return {.array = number,
          .views = array.shards,
          .staged_bytes = array.staged_bytes,
          .is_sliceable = array.is_sliceable && array.staged_bytes > 0};
}

StagedSlice StagedSlice::of_box(int number, const DType& dtype, int shard, const Box& box) {
  const View view{.box = box, .dtype = &dtype, .strides = {}};
  return {.array = number,
          .shard = shard,
          .views = {view},
          .staged_bytes = round_up(view.bytes(), limits::kStagingAlignment),
          .is_sliceable = true};
}

StagingBudget StagingBudget::within(std::int64_t bytes) {
  const auto total =
      static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(std::max<std::int64_t>(bytes, 1)));
  return {.batch = std::min(total / limits::kFewestStagedBatches, limits::kBatchBytes),
          .total = total};
}

Batches::Batches(std::vector<StagedSlice>& slices, Stager* stager, const StagingBudget& budget)
    : Batches(slices, stager, budget, fill_batches(slices, budget.batch)) {}

Batches::Batches(std::vector<StagedSlice>& slices, Stager* stager, const StagingBudget& budget,
                 const std::vector<std::size_t>& ends)
    : slices_(&slices), stager_(stager) {
  Batch last;
  for (const std::size_t end : ends) {
    Batch batch{.begin = last.end,
                .end = end,
                .offset = round_up(last.offset + last.bytes, limits::kStagingAlignment)};
    for (std::size_t i = batch.begin; i < end; ++i) batch.bytes += slices[i].staged_bytes;
    if (batch.bytes > 0 && stager == nullptr) {
      fail(ErrorCode::Other, "an array needs staging, but there is no Stager");
    }
    if (batch.offset + batch.bytes > budget.total) batch.offset = 0;
    ring_bytes_ = std::max(ring_bytes_, batch.offset + batch.bytes);
    batches_.push_back(last = batch);
  }
}

void Batches::run(TaskQueue& queue, const Poll& poll,
                  const std::function<void(const Batch&)>& start) {
  std::deque<std::pair<const Batch*, TaskQueue::Mark>> staged;
  const auto release_oldest = [&] {
    queue.wait(staged.front().second, poll);
    release(*staged.front().first);
    staged.pop_front();
  };
  for (const Batch& batch : batches_) {
    const auto is_in_way = [&](const auto& other) { return overlap_in_ring(*other.first, batch); };
    while (staged.size() == limits::kMostStagedBatches || std::ranges::any_of(staged, is_in_way)) {
      release_oldest();
    }
    poll();
    stage(batch);
    start(batch);
    staged.emplace_back(&batch, queue.mark());
  }
  while (!staged.empty()) release_oldest();
}

std::vector<StagedSlice*> Batches::on_device(const Batch& batch) const {
  std::vector<StagedSlice*> slices;
  for (std::size_t i = batch.begin; i < batch.end; ++i) {
    if ((*slices_)[i].staged_bytes > 0) slices.push_back(&(*slices_)[i]);
  }
  return slices;
}

void Batches::stage(const Batch& batch) {
  if (batch.bytes == 0) return;
  stager_->stage(on_device(batch), {.offset = batch.offset, .ring_bytes = ring_bytes_});
}

void Batches::release(const Batch& batch) {
  if (batch.bytes == 0) return;
  stager_->release(on_device(batch));
  untrimmed_bytes_ += batch.bytes;
  if (untrimmed_bytes_ < limits::kUntrimmedBytes) return;
  untrimmed_bytes_ = 0;
#ifdef __GLIBC__
  // Frameworks allocate the host copies. glibc keeps freed ones and often cannot reuse them, which
  // would take a process to several times the budget.
  ::malloc_trim(0);
#endif
}

}  // namespace shardkeep
