#include "base/workers.h"

#include <sched.h>

#include <algorithm>
#include <utility>

#include "base/limits.h"

namespace shardkeep {
namespace {

struct Cancelled : std::exception {};

}  // namespace

int usable_threads() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores, 1, limits::kThreads);
}

Workers::Workers(int threads, std::size_t count, Task task)
    : task_(std::move(task)), count_(count) {
  try {
    for (int thread = 0; thread < threads && std::cmp_less(thread, count); ++thread) {
      threads_.emplace_back(&Workers::run, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  cancelled_ = true;
  for (std::thread& thread : threads_) thread.join();
}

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
  ++ended_;
  thread_ended_.notify_all();
}

void Workers::wait(const Poll& poll) {
  std::unique_lock lock(mutex_);
  while (!thread_ended_.wait_for(lock, limits::kPollInterval,
                                 [this] { return ended_ == threads_.size(); })) {
    lock.unlock();
    poll();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace shardkeep
