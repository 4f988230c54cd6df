#include "engine/staging.h"

#include <malloc.h>

#include <algorithm>
#include <bit>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {

Portion Portion::whole(int number, const LocalArray& array) {
  return {number, kNone, array.shards, array.staged_bytes};
}

Portion Portion::slice(int number, const LocalArray& array, int shard, const Box& box) {
  const View view{box, array.dtype, nullptr, {}};
  return {number, shard, {view}, round_up(view.bytes(), limits::kStagingAlignment)};
}

std::int64_t staging_bytes(std::int64_t budget) {
  return static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::max<std::int64_t>(budget, 1)));
}

Waves::Waves(std::vector<Portion>& portions, Stager* stager, std::int64_t wave_bytes)
    : portions_(&portions), stager_(stager), wave_bytes_(wave_bytes), waves_(1) {
  for (std::size_t i = 0; i < portions.size(); ++i) {
    const std::int64_t bytes = portions[i].staged_bytes;
    if (bytes > 0 && stager == nullptr) fail("an array needs staging, but there is no Stager");
    if (bytes > 0 && waves_.back().bytes > 0 && waves_.back().bytes + bytes > wave_bytes) {
      waves_.push_back({i, i, 0});
    }
    ++waves_.back().end;
    waves_.back().bytes += bytes;
    peak_bytes_ = std::max(peak_bytes_, waves_.back().bytes);
  }
}

std::vector<Portion*> Waves::on_device(const Wave& wave) const {
  std::vector<Portion*> portions;
  for (std::size_t i = wave.begin; i < wave.end; ++i) {
    if ((*portions_)[i].staged_bytes > 0) portions.push_back(&(*portions_)[i]);
  }
  return portions;
}

std::int64_t Waves::with_next(std::size_t wave) const {
  const std::int64_t both =
      wave + 1 < waves_.size() ? waves_[wave].bytes + waves_[wave + 1].bytes : 0;
  return both <= 2 * wave_bytes_ ? both : 0;
}

void Waves::stage(const Wave& wave) {
  if (wave.bytes > 0) stager_->stage(on_device(wave), peak_bytes_);
}

void Waves::release(const Wave& wave) {
  if (wave.bytes == 0) return;
  stager_->release(on_device(wave));
  untrimmed_bytes_ += wave.bytes;
  if (untrimmed_bytes_ < limits::kUntrimmedBytes) return;
  untrimmed_bytes_ = 0;
#ifdef __GLIBC__
  // Frameworks allocate the host copies. glibc keeps freed ones and often cannot reuse them, which
  // would take a process to several times the budget.
  ::malloc_trim(0);
#endif
}

void Waves::run(const std::function<std::unique_ptr<Workers>(const Wave&)>& start,
                const Poll& poll) {
  for (std::size_t i = 0; i < waves_.size(); ++i) peak_bytes_ = std::max(peak_bytes_, with_next(i));
  bool is_staged = false;
  for (std::size_t i = 0; i < waves_.size(); ++i) {
    poll();
    if (!is_staged) stage(waves_[i]);
    const std::unique_ptr<Workers> workers = start(waves_[i]);
    is_staged = with_next(i) > 0;
    if (is_staged) stage(waves_[i + 1]);
    workers->wait(poll);
    release(waves_[i]);
  }
}

}  // namespace shardkeep
