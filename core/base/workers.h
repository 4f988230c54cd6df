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

/// Runs tasks 0 to count - 1 on threads of its own, starting at once. No thread outlives the
/// object, so a task may borrow the caller's memory and a later fork finds nothing running.
class Workers {
 public:
  struct Context {
    std::size_t task;
    int thread;
    /// Set after any failure. A long task checks it and returns early. The thread's
    /// PollScope does so for a wait.
    const std::atomic<bool>* cancelled;
  };
  using Task = std::function<void(const Context&)>;

  Workers(int threads, std::size_t count, Task task);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  /// Returns when every task has run, or throws the first failure.
  void wait(const Poll& poll);

 private:
  void run(int thread);

  Task task_;
  std::size_t count_;
  std::atomic<std::size_t> next_{0};
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::unique_ptr<ThreadSet> crew_;  // last, so that its threads end before the rest goes
};

}  // namespace shardkeep
