// Running numbered tasks in parallel.
#pragma once

#include <cstddef>
#include <utility>

#include "base/task_queue.h"

namespace shardkeep {

inline int usable_threads() { return Threads::current().usable(); }

/// A TaskQueue with one pool and one job, which the constructor starts: tasks 0 to count - 1.
class Workers {
 public:
  using Context = TaskQueue::Context;

  Workers(int threads, std::size_t count, TaskQueue::Task task) : queue_({threads}) {
    queue_.add(/*pool=*/0, count, std::move(task));
  }

  /// Returns when every task has run, and calls `poll` meanwhile. Throws the first failure of a
  /// task, or what `poll` throws.
  void wait(const Poll& poll) { queue_.wait(queue_.mark(), poll); }

 private:
  TaskQueue queue_;
};

}  // namespace shardkeep
