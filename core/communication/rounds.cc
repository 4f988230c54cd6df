// Joining a session, its rounds as a follower and as rank 0, and leaving it.
#include "communication/rounds.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/limits.h"
#include "base/wire.h"
#include "communication/combined_route.h"
#include "communication/direct_route.h"

namespace shardkeep {
namespace {

const char* round_name(RoundKind kind) {
  switch (kind) {
    case RoundKind::Join: return "the start of the call";
    case RoundKind::Barrier: return "a barrier";
    case RoundKind::Broadcast: return "a broadcast";
    case RoundKind::Reduce: return "a reduction";
    case RoundKind::AllGather: return "an all-gather";
    case RoundKind::Gather: return "a gather";
    case RoundKind::GatherScatter: return "a gather and scatter";
    case RoundKind::Offer: return "an optional broadcast";
    case RoundKind::Finish: return "the end of the call";
  }
  return "a round of an unknown kind";
}

/// Removes the last byte of each follower's message, which is its kind, and throws unless that is
/// `kind`. The kind comes last so that a long message need not be moved.
void strip_kinds(Rounds::Messages& messages, RoundKind kind) {
  for (std::size_t rank = 1; rank < messages.size(); ++rank) {
    std::string& message = messages[rank];
    const auto theirs = static_cast<RoundKind>(message.empty() ? UINT8_MAX : message.back());
    if (theirs != kind) {
      fail(ErrorCode::Mismatch, "the ranks are out of step: rank 0 is at ", round_name(kind),
           " but rank ", rank, " is at ", round_name(theirs),
           "; pass the same options, and run one shardkeep version, on all");
    }
    message.pop_back();
  }
}

}  // namespace

Rounds::Rounds(Group& group, Mailbox& mailbox, SessionKeys& keys, Clock& clock, Hooks hooks)
    : group_(&group),
      mailbox_(&mailbox),
      keys_(&keys),
      clock_(&clock),
      hooks_(std::move(hooks)),
      route_((group.combiner() == nullptr ? make_direct_route : make_combined_route)(
          {.group = &group, .mailbox = &mailbox, .keys = &keys, .clock = &clock})) {}

void Rounds::join() {
  if (group_->size() == 1) return;
  round_ = 0;
  keys_->set_id("");
  if (group_->rank() == 0) {
    group_->history().note_stale(std::exchange(spent_keys_, {}));
    keys_->set_id(route_->begin(hooks_.rendezvous_poll));
    return;
  }
  const auto wait = [&] { return route_->await_id({hooks_.poll, hooks_.rendezvous_poll}); };
  keys_->set_id(await(wait, /*awaited_key=*/""));
}

std::string Rounds::run(RoundKind kind, std::string message, const Decide& decide) {
  std::string result = group_->rank() == 0 ? coordinate(kind, std::move(message), decide)
                                           : follow(kind, std::move(message));
  ++round_;
  return result;
}

std::string Rounds::offer(std::string text, bool is_wanted) {
  const std::string key = keys_->offer(round_);
  const bool is_follower = group_->rank() != 0;
  bool is_posted = false;
  run(RoundKind::Offer, wire::encode(is_wanted && is_follower), [&](const Messages& wishes) {
    is_posted = std::ranges::any_of(wishes, wire::decode<bool>);
    if (is_posted) mailbox_->post({{key, text}}, hooks_.rendezvous_poll);
    return Messages(1);
  });
  if (is_posted) spent_keys_.push_back(key);
  if (!is_follower) return text;
  if (!is_wanted) return "";
  return await([&] { return route_->await(key, {hooks_.poll, hooks_.rendezvous_poll}); }, key);
}

std::string Rounds::follow(RoundKind kind, std::string message) {
  message.push_back(static_cast<char>(kind));
  const bool is_own = kind == RoundKind::GatherScatter;
  const Route::Polls polls{.waiting = hooks_.poll, .requesting = hooks_.rendezvous_poll};
  const auto exchange = [&] {
    route_->post(round_, std::move(message), polls);
    return route_->await_reply(round_, is_own, polls);
  };
  return await(exchange, route_->reply_key(round_, is_own));
}

std::string Rounds::await(const std::function<std::string()>& wait,
                          const std::string& awaited_key) {
  try {
    return wait();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut) fail_for_missing(find_missing(awaited_key));
    throw;
  }
}

std::vector<int> Rounds::find_missing(const std::string& awaited_key) {
  std::vector<int> missing;
  succeeds([&] {
    if (keys_->id().empty() || awaited_key.empty()) return;
    const Poll poll = grace();
    missing = route_->find_absent(round_, poll);
    // Once rank 0 has replied it may erase the messages, and their absence means nothing.
    if (mailbox_->peek({awaited_key}, poll).front()) missing.clear();
  });
  return missing.empty() ? std::vector{0} : missing;
}

std::string Rounds::coordinate(RoundKind kind, std::string message, const Decide& decide) {
  Messages messages(group_->size());
  messages.front() = std::move(message);
  const auto earlier_keys = std::ssize(spent_keys_);
  if (group_->size() > 1) collect(messages);
  is_failure_shared_ = true;  // and it stays so if one of the next two steps throws
  strip_kinds(messages, kind);
  Messages replies = decide(messages);
  is_failure_shared_ = false;
  if (group_->size() == 1) return std::move(replies.front());

  route_->reply(round_, replies, kind == RoundKind::GatherScatter, spent_keys_,
                hooks_.rendezvous_poll);
  // Every follower has posted in this round, and so is done with the keys of the round before.
  mailbox_->erase({spent_keys_.begin(), spent_keys_.begin() + earlier_keys},
                  hooks_.rendezvous_poll);
  spent_keys_.erase(spent_keys_.begin(), spent_keys_.begin() + earlier_keys);
  return std::move(replies.front());
}

void Rounds::collect(Messages& messages) {
  std::ranges::move(route_->message_keys(round_), std::back_inserter(spent_keys_));
  std::vector<int> awaited = route_->followers();
  const auto have_all_come = [&] {
    if (round_ == 0) missing_ = awaited;  // a rank that has not joined will say no goodbye
    route_->look(round_, awaited, messages, spent_keys_, hooks_.rendezvous_poll);
    return awaited.empty();
  };
  try {
    wait_until(have_all_come, hooks_.poll);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut && !awaited.empty()) fail_for_missing(awaited);
    throw;
  }
  missing_.clear();
}

void Rounds::say_goodbye(bool has_failed, const std::vector<int>& also_missing,
                         const Group::Keys& also_erased) {
  if (keys_->id().empty()) return;
  constexpr int kRound = SessionKeys::kGoodbyeRound;
  const Poll poll = grace();
  if (has_failed) succeeds([&] { route_->note_failure(poll); });
  if (group_->rank() != 0) {
    succeeds([&] { route_->post(kRound, "", {.waiting = poll, .requesting = poll}); });
    keys_->set_id("");
    return;
  }
  std::ranges::copy(also_missing, std::back_inserter(missing_));
  std::ranges::sort(missing_);
  std::vector<int> awaited;
  std::ranges::set_difference(route_->followers(), missing_, std::back_inserter(awaited));
  std::ranges::copy(also_erased, std::back_inserter(spent_keys_));
  std::ranges::move(route_->message_keys(kRound), std::back_inserter(spent_keys_));
  Messages goodbyes(group_->size());
  const auto have_all_left = [&] {
    route_->look(kRound, awaited, goodbyes, spent_keys_, poll);
    return awaited.empty();
  };
  const bool is_erased = succeeds([&] {
    wait_until(have_all_left, poll);
    mailbox_->erase(spent_keys_, poll);
  });
  if (has_failed) {
    // A missing rank may yet post, and a slow one has yet to learn of the failure.
    std::ranges::move(route_->message_keys(round_), std::back_inserter(spent_keys_));
    spent_keys_.push_back(keys_->abort());
  }
  if (has_failed || !is_erased) group_->history().note_stale(spent_keys_);
  spent_keys_.clear();
  keys_->set_id("");
}

Poll Rounds::grace() const {
  return [clock = clock_, end = clock_->now() + limits::kGrace] {
    if (clock->now() >= end) fail(ErrorCode::TimedOut, "the other ranks cannot be reached");
  };
}

void Rounds::fail_for_missing(std::vector<int> ranks) {
  is_failure_shared_ = true;
  missing_ = std::move(ranks);
  throw hooks_.missing_error(missing_);
}

}  // namespace shardkeep
