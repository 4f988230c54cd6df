#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"

namespace shardkeep {

/// Threads that are waited for together. The destructor joins them.
class ThreadSet {
 public:
  virtual ~ThreadSet() = default;

  /// `body` must not throw.
  virtual void start(std::function<void()> body) = 0;
  virtual bool ends_within(Clock::Duration duration) = 0;
};

/// Where Workers get their threads. A simulation replaces it, to decide which runs when.
class Threads {
 public:
  virtual ~Threads() = default;

  /// How many this process can keep busy, up to limits::kThreads.
  virtual int usable();
  virtual std::unique_ptr<ThreadSet> make_thread_set();

  static Threads& current();
  /// For the whole process, while no Workers exist. Null brings back the system's.
  static void replace(Threads* threads);
};

}  // namespace shardkeep
