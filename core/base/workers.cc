#include "base/workers.h"

#include <utility>

#include "base/limits.h"

namespace shardkeep {
namespace {

struct Cancelled : std::exception {};

}  // namespace

Workers::Workers(int threads, std::size_t count, Task task)
    : task_(std::move(task)), count_(count), crew_(Threads::current().make_thread_set()) {
  try {
    for (int thread = 0; thread < threads && std::cmp_less(thread, count); ++thread) {
      crew_->start([this, thread] { run(thread); });
    }
  } catch (...) {
    cancelled_ = true;
    throw;
  }
}

Workers::~Workers() { cancelled_ = true; }

void Workers::run(int thread) {
  std::exception_ptr failure;
  try {
    const PollScope scope([this] {
      if (cancelled_) throw Cancelled();
    });
    for (std::size_t task = next_++; task < count_ && !cancelled_; task = next_++) {
      task_({task, thread, &cancelled_});
    }
  } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): its cause is reported
  } catch (...) {
    failure = std::current_exception();
    cancelled_ = true;
  }
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = std::move(failure);
}

void Workers::wait(const Poll& poll) {
  while (!crew_->ends_within(limits::kPollInterval)) poll();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace shardkeep
