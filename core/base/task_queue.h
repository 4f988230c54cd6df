// Running tasks in parallel while more are being added.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/poll.h"
#include "base/threads.h"

namespace shardkeep {

/// Pools of threads. Each pool starts its tasks in the order in which they were added, and goes on
/// to the next job without waiting for the last to end. The first failure in any pool cancels the
/// tasks that remain, and so does the destructor. One thread at a time may call the methods.
///
/// No thread outlives the object. So a task may borrow the caller's memory, and a later fork finds
/// nothing running.
class TaskQueue {
 public:
  /// What a task is told: its number within its job, and that of its thread within its pool.
  struct Context {
    std::size_t task;
    int thread;
    /// Becomes true when the tasks are cancelled. A long task should check it and return early. A
    /// wait inside a Store ends by itself, through the thread's PollScope.
    const std::atomic<bool>* cancelled;
  };
  using Task = std::function<void(const Context&)>;
  /// Stands for all jobs that had been added at some moment.
  using Mark = std::size_t;

  /// `pool_sizes` has the most threads of each pool. They start only as they are needed.
  explicit TaskQueue(const std::vector<int>& pool_sizes);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue();

  /// Adds a job, which is to run tasks 0 to count - 1. `task` is destroyed once they have ended.
  void add(std::size_t pool, std::size_t count, Task task);

  [[nodiscard]] Mark mark() const { return added_; }

  /// Returns when every job up to `mark` has ended, and calls `poll` meanwhile. Throws the first
  /// failure of any task, or what `poll` throws.
  void wait(Mark mark, const Poll& poll);

 private:
  struct Job {
    Task task;
    std::size_t count = 0;
    std::size_t started = 0;
    std::size_t ended = 0;
  };
  struct Pool {
    int most_threads = 0;
    int threads = 0;
    /// The jobs that have a task left to start.
    std::deque<Mark> waiting = {};
    std::unique_ptr<Condition> has_work = {};
  };

  void serve(Pool& pool, int thread);
  void run_tasks(Pool& pool, int thread);
  /// Requires the lock.
  void cancel();

  std::mutex mutex_;
  std::vector<Pool> pools_;
  std::map<Mark, Job> unfinished_;
  Mark added_ = 0;
  std::unique_ptr<Condition> job_ended_;
  std::atomic<bool> cancelled_{false};
  std::exception_ptr failure_;
  std::unique_ptr<ThreadSet> threads_;  // last, so that its threads end before the rest goes
};

}  // namespace shardkeep
