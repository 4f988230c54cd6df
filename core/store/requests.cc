#include "store/requests.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

double seconds(Clock::Duration duration) {
  return static_cast<double>(duration / std::chrono::milliseconds(100)) / 10;
}

}  // namespace

/// Lists a request as open while it lives.
class Requests::Entry {
 public:
  Entry(Requests& requests, const std::string& action) : requests_(&requests) {
    const std::scoped_lock lock(requests.mutex_);
    open_ = requests.open_.insert(requests.open_.end(), {action, requests.clock_->now(), ""});
  }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() {
    const std::scoped_lock lock(requests_->mutex_);
    requests_->open_.erase(open_);
  }

  /// The failure of `attempt`, if it fails. What the PollScope throws passes through.
  std::optional<Error> run(const Attempt& attempt, const Poll& time_limit) {
    bool is_polling = false;
    try {
      attempt([&] {
        is_polling = true;
        PollScope::poll();
        is_polling = false;
        time_limit();
      });
      return std::nullopt;
    } catch (const Error& error) {
      if (is_polling) throw;
      const std::scoped_lock lock(requests_->mutex_);
      open_->last_failure = error.what();
      return Error(concat("cannot ", open_->action, ": ", error.what()), error.code());
    }
  }

 private:
  Requests* requests_;
  std::list<Open>::iterator open_;
};

void Requests::repeat(const Terms& terms, const Attempt& attempt) {
  Entry entry(*this, terms.action);
  Clock::Duration allowed =
      limits::kFirstAttempt + std::chrono::seconds(terms.bytes / limits::kSlowBytesPerSecond);
  std::optional<Clock::Duration> silent_since;
  for (Backoff backoff(*clock_);; backoff.pause()) {
    const Clock::Duration start = clock_->now();
    const std::optional<Error> failure = entry.run(attempt, [&] {
      if (clock_->now() - start < allowed) return;
      throw Error(concat("the server did not answer within ",
                         seconds(std::exchange(allowed, 2 * allowed)), " s"),
                  ErrorCode::Transient);
    });
    if (!failure) return;
    const bool is_unreachable = failure->code() == ErrorCode::Unreachable;
    if (is_unreachable && !silent_since) silent_since = clock_->now();
    if ((failure->code() != ErrorCode::Transient && !is_unreachable) ||
        (terms.patience && backoff.elapsed() >= *terms.patience) ||
        (is_unreachable && clock_->now() - *silent_since >= limits::kFirstContact)) {
      throw Error(*failure);
    }
  }
}

void Requests::once(const std::string& action, const Attempt& attempt) {
  if (const auto failure = Entry(*this, action).run(attempt, [] {})) throw Error(*failure);
}

std::string Requests::stall_reason() {
  const std::scoped_lock lock(mutex_);
  const Clock::Duration now = clock_->now();
  const auto slow = std::ranges::find_if(open_, [&](const Open& open) {
    return !open.last_failure.empty() || now - open.start >= limits::kSlowRequest;
  });
  if (slow == open_.end()) return "";
  return concat("trying for ", seconds(now - slow->start), " s to ", slow->action, " (",
                slow->last_failure.empty() ? "the server is slow, silent or overloaded"
                                           : "last, " + slow->last_failure,
                ")");
}

}  // namespace shardkeep
