// The deadline of a call, and the heartbeats that move it.
#include "communication/deadline.h"

#include <algorithm>
#include <utility>

#include "base/advice.h"
#include "base/limits.h"

namespace shardkeep {

Deadline::Deadline(Clock& clock, Clock::Duration timeout, bool waits_for_progress)
    : clock_(&clock),
      timeout_(timeout),
      waits_for_progress_(waits_for_progress),
      end_(clock.now() + timeout),
      own_end_(end_),
      last_poll_(clock.now()),
      next_heartbeat_(last_poll_ + (timeout / limits::kHeartbeatsPerTimeout)) {}

bool Deadline::is_near() const {
  return own_end_ - clock_->now() <= std::min<Clock::Duration>(timeout_ / 8, limits::kGrace);
}

void Deadline::check(const char* circumstance) const {
  if (has_passed()) throw error(circumstance);
}

Error Deadline::error(const std::string& circumstance) const {
  return Error(
      concat("timed out after ", timeout_text(), waits_for_progress_ ? " without progress" : "",
             circumstance, how_to_wait_longer("; if the work needs longer, ")),
      ErrorCode::TimedOut);
}

std::string Deadline::timeout_text() const {
  return concat(std::chrono::duration<double>(timeout_).count(), " s");
}

std::string Deadline::how_to_wait_longer(const char* lead) const {
  return advice(waits_for_progress_ ? Advice::RaiseProgressTimeout : Advice::RaiseTimeout, lead);
}

void Deadline::follow_own_progress() {
  if (!waits_for_progress_) return;
  const Clock::Duration now = clock_->now();
  // A long time without a poll was spent in the caller's own code, which counts as progress.
  const bool was_busy = now - std::exchange(last_poll_, now) >
                        std::max<Clock::Duration>(timeout_ / 2, limits::kGrace / 4);
  if (!has_progressed_.exchange(false) && !was_busy) return;
  end_ = own_end_ = now + timeout_;
  owes_heartbeat_ = true;
}

void Deadline::exchange_heartbeat(Mailbox& mailbox, const SessionKeys& keys, const Poll& poll) {
  const Clock::Duration now = clock_->now();
  if (!waits_for_progress_ || keys.id().empty() || now < next_heartbeat_) return;
  next_heartbeat_ = now + (timeout_ / limits::kHeartbeatsPerTimeout);
  if (std::exchange(owes_heartbeat_, false)) {
    // All ranks post to one key, so this may overwrite a heartbeat that this rank has not read.
    // The deadline moves as if it had read one.
    end_ = now + timeout_;
    last_heartbeat_ = to_hex(clock_->random(), 16);
    mailbox.post({{keys.heartbeat(), last_heartbeat_}}, poll);
    return;
  }
  const std::string seen = mailbox.peek({keys.heartbeat()}, poll).front().value_or("");
  if (std::exchange(last_heartbeat_, seen) != seen) end_ = now + timeout_;
}

}  // namespace shardkeep
