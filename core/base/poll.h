// Cooperative cancellation: how a wait learns that it should end.
#pragma once

#include <functional>

#include "base/clock.h"

namespace shardkeep {

/// A function that every wait calls regularly, on the waiting thread. It throws to end the wait,
/// for example at a deadline or an interrupt.
using Poll = std::function<void()>;

/// Sets, while it lives, the Poll for this thread's waits inside a Store, whose methods take none.
/// Scopes nest, and only the innermost one counts.
class PollScope {
 public:
  explicit PollScope(Poll poll);
  PollScope(const PollScope&) = delete;
  PollScope& operator=(const PollScope&) = delete;
  ~PollScope();

  /// Calls the Poll of this thread's innermost scope, if it has one.
  static void poll();

  /// Makes `scope` this thread's innermost scope, and returns the previous one. The simulation
  /// needs this to run several stacks in turn on one thread.
  static const PollScope* exchange(const PollScope* scope);

 private:
  Poll poll_;
  const PollScope* outer_;
};

/// Exponential backoff with jitter, for the attempts at one operation. The jitter keeps the ranks
/// from all coming back at once.
class Backoff {
 public:
  explicit Backoff(Clock& clock) : clock_(&clock), start_(clock.now()) {}

  /// Sleeps for about twice as long as the last time. Throws what the thread's PollScope throws.
  void pause();
  /// The time since construction.
  [[nodiscard]] Clock::Duration elapsed() const { return clock_->now() - start_; }

 private:
  Clock* clock_;
  Clock::Duration start_;
  Clock::Duration ceiling_{0};  // the last pause was between half of this and all of it
};

}  // namespace shardkeep
