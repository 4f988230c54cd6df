// How a wait learns that it should end.
#pragma once

#include <functional>

#include "base/clock.h"

namespace shardkeep {

/// Called regularly on the caller's thread during any wait. It throws to end the wait.
using Poll = std::function<void()>;

/// Sets the Poll for this thread's waits inside a Store, whose methods take none.
class PollScope {
 public:
  explicit PollScope(Poll poll);
  PollScope(const PollScope&) = delete;
  PollScope& operator=(const PollScope&) = delete;
  ~PollScope();

  /// Calls the innermost one, if there is any.
  static void poll();

  /// Gives this thread other scopes and returns its own, for running several stacks in turn.
  static const PollScope* exchange(const PollScope* scope);

 private:
  Poll poll_;
  const PollScope* outer_;
};

/// The pauses between the attempts at one thing. They double, and are spread at random so that
/// ranks do not come back all at once.
class Backoff {
 public:
  explicit Backoff(Clock& clock) : clock_(&clock), start_(clock.now()) {}

  void pause();
  [[nodiscard]] Clock::Duration elapsed() const { return clock_->now() - start_; }

 private:
  Clock* clock_;
  Clock::Duration start_;
  Clock::Duration longest_{0};
};

}  // namespace shardkeep
