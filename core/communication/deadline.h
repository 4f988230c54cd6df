// When a session times out.
#pragma once

#include <atomic>
#include <string>

#include "base/clock.h"
#include "base/error.h"
#include "communication/mailbox.h"
#include "communication/session_keys.h"

namespace shardkeep {

/// One rank's deadline for a call. Normally it is fixed. In a call that waits for progress it moves
/// on whenever any rank makes some, which the ranks tell each other by heartbeats.
class Deadline {
 public:
  Deadline(Clock& clock, Clock::Duration timeout, bool waits_for_progress);

  [[nodiscard]] Clock::Duration remaining() const { return end_ - clock_->now(); }
  /// The time since the call began, or since the deadline last moved.
  [[nodiscard]] Clock::Duration elapsed() const { return timeout_ - remaining(); }
  [[nodiscard]] bool has_passed() const { return clock_->now() >= end_; }
  /// Whether a stalled rank should give up now, so that its reason reaches the others in time. Only
  /// this rank's own progress counts. Heartbeats are read late, so a deadline that they have moved
  /// may come after those of the other ranks.
  [[nodiscard]] bool is_near() const;

  /// Throws error(circumstance) if the deadline has passed.
  void check(const char* circumstance) const;
  /// An ErrorCode::TimedOut whose message includes `circumstance`, such as ", waiting for ...".
  [[nodiscard]] Error error(const std::string& circumstance) const;
  /// The timeout for a message, as in "1.5 s".
  [[nodiscard]] std::string timeout_text() const;
  /// `lead` and the front end's advice on how to allow more time. Empty if it has none.
  [[nodiscard]] std::string how_to_wait_longer(const char* lead) const;

  /// Records that this rank has made progress. Any thread may call it.
  void note_progress() { has_progressed_.store(true, std::memory_order_relaxed); }
  /// Moves the deadline on if this rank has made progress since the last call.
  void follow_own_progress();
  /// Now and then, posts a heartbeat if this rank has made progress. If it has not, reads the
  /// heartbeat instead, and moves the deadline on if another rank has changed it.
  void exchange_heartbeat(Mailbox& mailbox, const SessionKeys& keys, const Poll& poll);

 private:
  Clock* clock_;
  Clock::Duration timeout_;
  bool waits_for_progress_;
  Clock::Duration end_;
  Clock::Duration own_end_;  // what `end_` would be without heartbeats

  std::atomic<bool> has_progressed_ = false;
  Clock::Duration last_poll_;
  Clock::Duration next_heartbeat_;
  bool owes_heartbeat_ = false;
  std::string last_heartbeat_;  // the value that this rank last posted or read
};

}  // namespace shardkeep
