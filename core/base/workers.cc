// The threads take tasks from a shared counter until none is left or one has failed.
#include "base/workers.h"

#include <utility>

#include "base/limits.h"

namespace shardkeep {
namespace {

/// Ends a wait within a task that has been cancelled.
struct Cancelled : std::exception {};

}  // namespace

Workers::Workers(int threads, std::size_t count, Task task)
    : task_(std::move(task)), count_(count), threads_(Threads::current().make_thread_set()) {
  try {
    for (int thread = 0; thread < threads && std::cmp_less(thread, count); ++thread) {
      threads_->start([this, thread] { run(thread); });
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
      task_({.task = task, .thread = thread, .cancelled = &cancelled_});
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
  while (!threads_->ends_within(limits::kPollInterval)) poll();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace shardkeep
