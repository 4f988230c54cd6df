#include "state/staging.h"

#include <malloc.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {

StagedSlice StagedSlice::whole(int number, const LocalArray& array) {
  return {.array = number, .views = array.shards, .staged_bytes = array.staged_bytes};
}

StagedSlice StagedSlice::of_box(int number, const LocalArray& array, int shard, const Box& box) {
  const View view{.box = box, .dtype = array.dtype, .strides = {}};
  return {.array = number,
          .shard = shard,
          .views = {view},
          .staged_bytes = round_up(view.bytes(), limits::kStagingAlignment)};
}

std::int64_t staging_bytes(std::int64_t budget) {
  return static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::max<std::int64_t>(budget, 1)));
}

Batches::Batches(std::vector<StagedSlice>& slices, Stager* stager, std::int64_t batch_bytes)
    : slices_(&slices), stager_(stager), batch_bytes_(batch_bytes), batches_(1) {
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const std::int64_t bytes = slices[i].staged_bytes;
    if (bytes > 0 && stager == nullptr) {
      fail(ErrorCode::Other, "an array needs staging, but there is no Stager");
    }
    if (bytes > 0 && batches_.back().bytes > 0 && batches_.back().bytes + bytes > batch_bytes) {
      batches_.push_back({.begin = i, .end = i});
    }
    ++batches_.back().end;
    batches_.back().bytes += bytes;
    peak_bytes_ = std::max(peak_bytes_, batches_.back().bytes);
  }
}

std::vector<StagedSlice*> Batches::on_device(const Batch& batch) const {
  std::vector<StagedSlice*> slices;
  for (std::size_t i = batch.begin; i < batch.end; ++i) {
    if ((*slices_)[i].staged_bytes > 0) slices.push_back(&(*slices_)[i]);
  }
  return slices;
}

std::int64_t Batches::with_next(std::size_t batch) const {
  const std::int64_t both =
      batch + 1 < batches_.size() ? batches_[batch].bytes + batches_[batch + 1].bytes : 0;
  return both <= 2 * batch_bytes_ ? both : 0;
}

void Batches::stage(const Batch& batch) {
  if (batch.bytes > 0) stager_->stage(on_device(batch), peak_bytes_);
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

const Batches::Batch* Batches::next(const Poll& poll) {
  if (next_ > 0) {
    release(batches_[next_ - 1]);
  } else {
    // The stager hears the peak with the first batch, and double buffering raises it.
    for (std::size_t i = 0; i < batches_.size(); ++i) {
      peak_bytes_ = std::max(peak_bytes_, with_next(i));
    }
  }
  if (next_ == batches_.size()) return nullptr;
  poll();
  if (!std::exchange(is_next_staged_, false)) stage(batches_[next_]);
  return &batches_[next_++];
}

void Batches::stage_ahead() {
  is_next_staged_ = with_next(next_ - 1) > 0;
  if (is_next_staged_) stage(batches_[next_]);
}

}  // namespace shardkeep
