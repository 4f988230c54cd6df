// Running numbered tasks in parallel.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "base/poll.h"
#include "base/threads.h"

namespace shardkeep {

inline int usable_threads() { return Threads::current().usable(); }

/// Runs tasks 0 to count - 1 on new threads, which the constructor starts. The first failure
/// cancels the tasks that remain, and so does the destructor.
///
/// No thread outlives the object. So a task may borrow the caller's memory, and a later fork finds
/// nothing running.
class Workers {
 public:
  /// What a task is told: its own number, and that of the thread which runs it.
  struct Context {
    std::size_t task;
    int thread;
    /// Becomes true when the tasks are cancelled. A long task should check it and return early. A
    /// wait inside a Store ends by itself, through the thread's PollScope.
    const std::atomic<bool>* cancelled;
  };
  using Task = std::function<void(const Context&)>;

  Workers(int threads, std::size_t count, Task task);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  /// Returns when every task has run, and calls `poll` meanwhile. Throws the first failure of a
  /// task, or what `poll` throws.
  void wait(const Poll& poll);

 private:
  void run(int thread);

  Task task_;
  std::size_t count_;
  std::atomic<std::size_t> next_{0};
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::unique_ptr<ThreadSet> threads_;  // last, so that its threads end before the rest goes
};

}  // namespace shardkeep
