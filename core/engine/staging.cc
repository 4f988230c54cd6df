#include "engine/staging.h"

#include <malloc.h>

#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {

Waves::Waves(std::vector<LocalArray>& arrays, std::vector<int> numbers, Stager* stager,
             std::int64_t wave_bytes)
    : arrays_(&arrays),
      numbers_(std::move(numbers)),
      stager_(stager),
      wave_bytes_(wave_bytes),
      waves_(1) {
  for (std::size_t i = 0; i < numbers_.size(); ++i) {
    const std::int64_t bytes = arrays[numbers_[i]].staged_bytes;
    if (bytes > 0 && stager == nullptr) fail("an array needs staging, but there is no Stager");
    if (bytes > 0 && waves_.back().bytes > 0 && waves_.back().bytes + bytes > wave_bytes) {
      waves_.push_back({i, i, 0});
    }
    ++waves_.back().end;
    waves_.back().bytes += bytes;
  }
}

std::vector<int> Waves::on_device(const Wave& wave) const {
  std::vector<int> numbers;
  for (std::size_t i = wave.begin; i < wave.end; ++i) {
    if ((*arrays_)[numbers_[i]].staged_bytes > 0) numbers.push_back(numbers_[i]);
  }
  return numbers;
}

void Waves::stage(const Wave& wave) {
  if (wave.bytes > 0) stager_->stage(on_device(wave), *arrays_);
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
  bool is_staged = false;
  for (std::size_t i = 0; i < waves_.size(); ++i) {
    poll();
    if (!is_staged) stage(waves_[i]);
    const std::unique_ptr<Workers> workers = start(waves_[i]);
    is_staged = i + 1 < waves_.size() && waves_[i].bytes + waves_[i + 1].bytes <= 2 * wave_bytes_;
    if (is_staged) stage(waves_[i + 1]);
    workers->wait(poll);
    release(waves_[i]);
  }
}

}  // namespace shardkeep
