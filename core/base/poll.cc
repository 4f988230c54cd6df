// Each thread's stack of PollScopes, and the backoff that polls it.
#include "base/poll.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"

namespace shardkeep {
namespace {

thread_local const PollScope* innermost = nullptr;

}  // namespace

PollScope::PollScope(Poll poll) : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

PollScope::~PollScope() { innermost = outer_; }

void PollScope::poll() {
  if (innermost != nullptr) innermost->poll_();
}

const PollScope* PollScope::exchange(const PollScope* scope) {
  return std::exchange(innermost, scope);
}

void Backoff::pause() {
  ceiling_ = std::clamp<Clock::Duration>(2 * ceiling_, limits::kFirstPause, limits::kLongestPause);
  const Clock::Duration half = ceiling_ / 2;
  const Clock::Duration end =
      clock_->now() + half + Clock::Duration(clock_->random() % half.count());
  for (Clock::Duration now = clock_->now(); now < end; now = clock_->now()) {
    clock_->sleep(std::min<Clock::Duration>(end - now, limits::kPollInterval));
    PollScope::poll();
  }
}

}  // namespace shardkeep
