#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/poll.h"

namespace shardkeep {

/// How many threads this process can keep busy, up to limits::kThreads.
int usable_threads();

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
  void stop();

  Task task_;
  std::size_t count_;
  std::atomic<std::size_t> next_{0};
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;
  std::condition_variable thread_ended_;
  std::size_t ended_ = 0;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace shardkeep
