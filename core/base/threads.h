// The seam for starting threads.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace shardkeep {

/// Threads that are waited for together. The destructor joins them.
class ThreadSet {
 public:
  virtual ~ThreadSet() = default;

  /// Runs `body`, which must not throw, on a new thread.
  virtual void start(std::function<void()> body) = 0;
  /// Waits for up to `duration`, and returns whether all the threads have ended.
  virtual bool ends_within(Clock::Duration duration) = 0;
};

/// A condition variable.
class Condition {
 public:
  virtual ~Condition() = default;

  /// Releases the lock until notify_all() or the time limit, if there is one. It may return early.
  virtual void wait(std::unique_lock<std::mutex>& lock, std::optional<Clock::Duration> limit) = 0;
  virtual void notify_all() = 0;
};

/// The source of the threads that a TaskQueue runs on. This class uses the system's. The simulation
/// replaces it, to decide which thread runs when.
class Threads {
 public:
  virtual ~Threads() = default;

  /// How many threads this process can keep busy: its cores, up to limits::kThreads.
  virtual int usable();
  virtual std::unique_ptr<ThreadSet> make_thread_set();
  virtual std::unique_ptr<Condition> make_condition();

  static Threads& current();
  /// Replaces current() for the whole process. No TaskQueue may exist. Null restores the system's.
  static void replace(Threads* threads);
};

}  // namespace shardkeep
