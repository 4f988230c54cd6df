// The one loop that repeats requests to an object store.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "base/poll.h"

namespace shardkeep {

class Requests {
 public:
  using Attempt = std::function<void(const Poll&)>;

  struct Terms {
    /// As in "cannot list gs://bucket/run".
    std::string action;
    /// An attempt that is too slow for so many is given up, and the next gets twice the time.
    std::int64_t bytes = 0;
    /// Without this, the attempts go on until the thread's PollScope ends them.
    std::optional<Clock::Duration> patience = {};
  };

  explicit Requests(Clock& clock) : clock_(&clock) {}

  /// Repeats `attempt` until it succeeds, or fails for good. An address that has never been heard
  /// from is more likely wrong than down, so ErrorCode::Unreachable is borne only briefly.
  void repeat(const Terms& terms, const Attempt& attempt);

  /// For what cannot be repeated or given up.
  void once(const std::string& action, const Attempt& attempt);

  /// See Store::stall_reason().
  std::string stall_reason();

  [[nodiscard]] Clock& clock() const { return *clock_; }

 private:
  struct Open {
    std::string action;
    Clock::Duration start;
    std::string last_failure;
  };
  class Entry;

  Clock* clock_;
  std::mutex mutex_;
  std::list<Open> open_;  // oldest first
};

}  // namespace shardkeep
