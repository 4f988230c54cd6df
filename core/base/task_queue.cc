// Each thread takes the next task of its pool's oldest job, and sleeps while there is none.
#include "base/task_queue.h"

#include <utility>

#include "base/limits.h"

namespace shardkeep {
namespace {

/// Ends a wait within a task that has been cancelled.
struct Cancelled : std::exception {};

}  // namespace

TaskQueue::TaskQueue(const std::vector<int>& pool_sizes)
    : job_ended_(Threads::current().make_condition()),
      threads_(Threads::current().make_thread_set()) {
  pools_.reserve(pool_sizes.size());
  for (const int size : pool_sizes) {
    pools_.push_back({.most_threads = size, .has_work = Threads::current().make_condition()});
  }
}

TaskQueue::~TaskQueue() {
  const std::scoped_lock lock(mutex_);
  cancel();
}

void TaskQueue::cancel() {
  cancelled_ = true;
  for (const Pool& pool : pools_) pool.has_work->notify_all();
  job_ended_->notify_all();
}

void TaskQueue::add(std::size_t pool, std::size_t count, Task task) {
  if (count == 0) return;
  Pool& chosen = pools_.at(pool);
  {
    const std::scoped_lock lock(mutex_);
    unfinished_.emplace(++added_, Job{.task = std::move(task), .count = count});
    chosen.waiting.push_back(added_);
    chosen.has_work->notify_all();
  }
  for (; count > 0 && chosen.threads < chosen.most_threads; --count) {
    threads_->start([this, &chosen, thread = chosen.threads++] { serve(chosen, thread); });
  }
}

void TaskQueue::wait(Mark mark, const Poll& poll) {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] {
    return failure_ || unfinished_.empty() || unfinished_.begin()->first > mark;
  };
  while (!is_over()) {
    job_ended_->wait(lock, limits::kPollInterval);
    if (is_over()) break;
    lock.unlock();
    poll();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void TaskQueue::serve(Pool& pool, int thread) {
  try {
    const PollScope scope([this] {
      if (cancelled_) throw Cancelled();
    });
    run_tasks(pool, thread);
  } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): its cause is reported
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    cancel();
  }
}

void TaskQueue::run_tasks(Pool& pool, int thread) {
  std::unique_lock lock(mutex_);
  while (!cancelled_) {
    if (pool.waiting.empty()) {
      pool.has_work->wait(lock, std::nullopt);
      continue;
    }
    const Mark mark = pool.waiting.front();
    Job& job = unfinished_.at(mark);
    const std::size_t task = job.started++;
    if (job.started == job.count) pool.waiting.pop_front();
    lock.unlock();
    job.task({.task = task, .thread = thread, .cancelled = &cancelled_});
    lock.lock();
    if (++job.ended < job.count) continue;
    unfinished_.erase(mark);
    job_ended_->notify_all();
  }
}

}  // namespace shardkeep
