// The life of a session: how it starts, what its waits check, and how it ends.
#include "communication/session.h"

#include <algorithm>
#include <limits>

#include "base/advice.h"
#include "base/contains.h"
#include "communication/host_relay.h"

namespace shardkeep {

Session::Session(Group& group, Call call, SessionOptions options)
    : group_(&group),
      call_(std::move(call)),
      options_(std::move(options)),
      mailbox_(group),
      deadline_(clock(), options_.timeout, options_.waits_for_progress),
      rendezvous_poll_([this] {
        check_locally();
        deadline_.check(", waiting for the rendezvous store, which rank 0 normally hosts");
      }),
      poll_([this] { check_all(); }),
      rounds_(group, mailbox_, keys_, clock(),
              {.poll = poll_,
               .rendezvous_poll = rendezvous_poll_,
               .missing_error = [this](const auto& ranks) { return missing_error(ranks); }}),
      abort_(mailbox_, keys_),
      next_abort_check_(
          clock().now() +
          std::max<Clock::Duration>(limits::kShortestAbortCheckInterval, abort_check_spacing())),
      progress_(clock()) {}

// ---- Starting and finishing ----

void Session::start() {
  CallHistory& history = group_->history();
  if (history.in_call.exchange(true)) {
    fail(ErrorCode::Usage,
         "this rank is already in a save or load with the same group; let that one return first");
  }
  const std::int64_t number = history.next_number++;
  holds_group_ = true;
  Combiner* const combiner = group_->combiner();
  bool sets_up_hosts = false;
  // If a rank is late, it fails, and the others join again to meet its next call.
  while (!has_started_) {
    rounds_.join();
    const Arrival arrival{.call = call_,
                          .number = number,
                          .abandoned = history.abandoned,
                          .lacks_host = combiner != nullptr && !combiner->host()};
    const JoinResult joined = round(RoundKind::Join, arrival, check_arrivals);
    if (contains(joined.late, rank())) {
      keys_.set_id("");  // so this failure stays on this rank
      fail({.code = ErrorCode::RankMissing, .rank = rank()},
           "the other ranks gave up on this call before this one made it",
           deadline_.how_to_wait_longer("; "));
    }
    if (joined.number > std::numeric_limits<std::int64_t>::max() / 2) {
      fail(ErrorCode::Mismatch, "a message between ranks is malformed: its call number overflows");
    }
    has_started_ = joined.late.empty();
    if (has_started_) history.next_number = joined.number + 1;
    sets_up_hosts = joined.sets_up_hosts && combiner != nullptr;
  }
  history.abandoned.clear();
  mailbox_.erase(history.take_stale(), rendezvous_poll_);
  if (!sets_up_hosts) return;
  set_up_hosts(*this, *combiner);
  rounds_.route().note_hosts();
}

Error Session::skip(const std::string& circumstance) {
  ++group_->history().next_number;
  group_->history().note_abandoned(call_);
  return {failure_prefix() + deadline_.error(", " + circumstance).what(),
          {.code = ErrorCode::TimedOut, .rank = rank(), .path = call_.resolved_path}};
}

Totals Session::finish() {
  const Totals own{.bytes = bytes_, .shared_bytes = shared_bytes_, .reused_bytes = reused_bytes_};
  Totals totals = round(RoundKind::Finish, std::pair(busy_time_.count(), own), [](const auto& all) {
    const auto slowest = std::ranges::max_element(
        all, {}, [](const auto& one) { return std::pair(one.first, one.second.bytes); });
    Totals sum{.slowest_rank = static_cast<int>(slowest - all.begin())};
    for (const auto& [time, one] : all) {
      sum.bytes += one.bytes;
      sum.shared_bytes += one.shared_bytes;
      sum.reused_bytes += one.reused_bytes;
    }
    return sum;
  });
  end(/*missing_ranks=*/{});
  totals.phases = progress_.phases();
  return totals;
}

void Session::end(const std::vector<int>& missing_ranks) {
  if (link_) succeeds([&] { link_->close(rounds_.grace()); });
  rounds_.say_goodbye(abort_.failure().has_value(), missing_ranks,
                      options_.waits_for_progress ? Group::Keys{keys_.heartbeat()} : Group::Keys{});
  leave();
}

void Session::leave() {
  link_.reset();
  if (std::exchange(holds_group_, false)) group_->history().in_call = false;
}

Totals Session::run(const std::function<void()>& work) {
  Totals totals;
  guard([&] {
    start();
    work();
    totals = finish();
  });
  return totals;
}

// ---- The work ----

std::string Session::encoded_round(RoundKind kind, std::string message,
                                   const Rounds::Decide& decide) {
  note_progress();
  std::string reply = rounds_.run(kind, std::move(message), decide);
  note_progress();  // the wait for the others, however long, was no stall of this rank's
  return reply;
}

void Session::barrier() {
  encoded_round(RoundKind::Barrier, "", [](const auto& /*all*/) { return Rounds::Messages(1); });
}

std::string Session::offer(std::string text, bool is_wanted) {
  note_progress();
  std::string offered = rounds_.offer(std::move(text), is_wanted);
  note_progress();
  return offered;
}

Link& Session::link() {
  if (!link_) link_ = group_->connect(keys_.link(dropped_links_), deadline_.remaining(), poll_);
  return *link_;
}

void Session::give_up_link() {
  if (link_) succeeds([&] { link_->close(rounds_.grace()); });
  link_.reset();
  ++dropped_links_;
  group_->history().has_failed_to_link = true;
}

void Session::warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    if (!contains(warnings_, warning)) warnings_.push_back(warning);
  }
}

void Session::count(std::int64_t bytes, Clock::Duration start) {
  bytes_ += bytes;
  busy_time_ += clock().now() - start;
}

// ---- What every wait checks ----

void Session::check_locally() {
  options_.interrupt();
  options_.require_peers();
  deadline_.follow_own_progress();
}

void Session::check_all() {
  check_locally();
  progress_.report_if_due();
  deadline_.exchange_heartbeat(mailbox_, keys_, rendezvous_poll_);
  check_stall();
  // At the deadline, another rank's failure is a better explanation than a timeout.
  if (deadline_.has_passed() || is_abort_check_due()) check_abort();
  deadline_.check("");
}

void Session::check_stall() {
  if (!stall_reason_ || !deadline_.is_near()) return;
  const std::string reason = stall_reason_();
  if (reason.empty()) return;
  // The others are told at once, because giving up the requests to a silent server takes a while.
  publish_failure(deadline_.error(", " + reason));
  throw deadline_.error(", " + reason);
}

bool Session::is_abort_check_due() {
  if (keys_.id().empty() || clock().now() < next_abort_check_) return false;
  // The longer the call has taken, the less a delay matters, and the more the store's load does.
  const auto interval =
      std::clamp<Clock::Duration>(deadline_.elapsed() / 4, limits::kShortestAbortCheckInterval,
                                  limits::kLongestAbortCheckInterval);
  next_abort_check_ = clock().now() + std::max(interval, abort_check_spacing());
  return rounds_.route().may_have_failed(rendezvous_poll_);
}

Clock::Duration Session::abort_check_spacing() const {
  return limits::kLooksPerAbortCheck * rounds_.route().request_spacing();
}

void Session::check_abort() {
  if (!keys_.id().empty()) abort_.check(rendezvous_poll_);
}

// ---- Failing ----

void Session::guard(const std::function<void()>& work) {
  const auto give_up = [this](const Error& error) {
    try {
      return abandon(error);
    } catch (...) {  // such as a second Ctrl-C
      leave();
      throw;
    }
  };
  try {
    work();
  } catch (const Error& error) {
    throw give_up(error);
  } catch (const std::exception& error) {
    throw give_up(options_.translate(error));
  }
}

void Session::allow_commit() {
  // A rank may have failed before its message of round 0, and then joined with its next call. Its
  // failure still stands, and on the strength of it other ranks may undo their writes.
  if (rank() == 0) check_abort();
  if (const auto& failure = abort_.failure()) fail(ErrorCode::Other, failure->message);
  commit_allowed_ = true;
}

Error Session::abandon(const Error& error) {
  publish_failure(error);
  const Abort failure = abort_.failure().value_or(Abort{});
  if (undo_ && (!commit_allowed_ || failure.rules_out_commit)) {
    const PollScope scope(rounds_.grace());
    succeeds(std::exchange(undo_, nullptr));
  }
  if (holds_group_ && !has_started_) group_->history().note_abandoned(call_);
  end(failure.missing);
  return {failure.message, failure.details};
}

void Session::publish_failure(const Error& error) {
  if (abort_.failure()) return;
  const bool is_own = !rounds_.is_failure_shared();
  ErrorDetails details = error.details();
  // A rank that finds another one missing is not at fault, even if it cannot say which one is.
  if (is_own && !details.rank && details.code != ErrorCode::RankMissing) details.rank = rank();
  if (details.path.empty()) details.path = call_.resolved_path;
  const std::string place =
      is_own && size() > 1 ? concat("on rank ", rank(), ", while ", progress_.phase(), ": ") : "";
  abort_.publish({.message = failure_prefix() + place + error.what(),
                  .rules_out_commit = !commit_allowed_,
                  .missing = rounds_.missing(),
                  .details = std::move(details)},
                 place, error.what(), rounds_.grace());
}

Error Session::missing_error(const std::vector<int>& ranks) const {
  const std::string complaint =
      has_started_
          ? concat(" did not finish ", progress_.phase(), " within ", deadline_.timeout_text(),
                   "; look there for a crash or a hang", deadline_.how_to_wait_longer(", or "))
          : concat(" did not call ", call_.verb, " within ", deadline_.timeout_text(),
                   ", or had already given up", advice(Advice::ActAlone));
  return {name_ranks(ranks) + complaint, {.code = ErrorCode::RankMissing, .rank = ranks.front()}};
}

std::string Session::failure_prefix() const {
  return concat("cannot ", call_.verb, " ", call_.resolved_path, ": ");
}

}  // namespace shardkeep
