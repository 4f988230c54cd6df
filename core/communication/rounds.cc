// Joining a session, its rounds as a follower and as rank 0, and leaving it.
#include "communication/rounds.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "base/limits.h"
#include "base/wire.h"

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

/// The members of `ranks` that have no value at their position in `values`.
std::vector<int> ranks_without(const Group::Values& values, const std::vector<int>& ranks) {
  std::vector<int> absent;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (!values[i]) absent.push_back(ranks[i]);
  }
  return absent;
}

}  // namespace

Rounds::Rounds(const Group& group, Mailbox& mailbox, SessionKeys& keys, Clock& clock, Hooks hooks)
    : rank_(group.rank()),
      size_(group.size()),
      mailbox_(&mailbox),
      keys_(&keys),
      clock_(&clock),
      hooks_(std::move(hooks)) {}

void Rounds::join() {
  if (size_ == 1) return;
  round_ = 0;
  keys_->set_id("");
  const std::string nonce = to_hex(clock_->random(), 16);
  if (rank_ == 0) {
    keys_->set_id(nonce);
    spent_keys_.clear();
    welcomed_nonces_.assign(size_, "");
    return;
  }
  mailbox_->post({{SessionKeys::hello(rank_), nonce}}, hooks_.rendezvous_poll);
  keys_->set_id(await(SessionKeys::welcome(nonce)));
  mailbox_->erase({SessionKeys::hello(rank_)}, hooks_.rendezvous_poll);
}

std::string Rounds::run(RoundKind kind, std::string message, const Decide& decide) {
  std::string result =
      rank_ == 0 ? coordinate(kind, std::move(message), decide) : follow(kind, std::move(message));
  ++round_;
  return result;
}

std::string Rounds::offer(std::string text, bool is_wanted) {
  const std::string key = keys_->offer(round_);
  bool is_posted = false;
  run(RoundKind::Offer, wire::encode(is_wanted && rank_ != 0), [&](const Messages& wishes) {
    is_posted = std::ranges::any_of(wishes, wire::decode<bool>);
    if (is_posted) mailbox_->post({{key, text}}, hooks_.rendezvous_poll);
    return Messages(1);
  });
  if (rank_ != 0) return is_wanted ? await(key) : "";
  if (is_posted) spent_keys_.push_back(key);
  return text;
}

std::string Rounds::follow(RoundKind kind, std::string message) {
  message.push_back(static_cast<char>(kind));
  mailbox_->post({{keys_->messages(round_, {rank_}).front(), std::move(message)}},
                 hooks_.rendezvous_poll);
  return await(kind == RoundKind::GatherScatter ? keys_->replies(round_, {rank_}).front()
                                                : keys_->common_reply(round_));
}

std::string Rounds::await(const std::string& key) {
  std::string message;
  const auto has_come = [&] {
    auto found = std::move(mailbox_->peek({key}, hooks_.rendezvous_poll).front());
    if (found) message = std::move(*found);
    return found.has_value();
  };
  try {
    wait_until(has_come, hooks_.poll);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut) fail_for_missing(find_missing(key));
    throw;
  }
  return message;
}

std::vector<int> Rounds::find_missing(const std::string& awaited_key) {
  std::vector<int> missing;
  succeeds([&] {
    if (keys_->id().empty()) return;
    const Poll poll = grace();
    missing =
        ranks_without(mailbox_->peek(keys_->messages(round_, followers()), poll), followers());
    // Once rank 0 has replied it erases the messages, and their absence means nothing.
    if (mailbox_->peek({awaited_key}, poll).front()) missing.clear();
  });
  return missing.empty() ? std::vector{0} : missing;
}

std::string Rounds::coordinate(RoundKind kind, std::string message, const Decide& decide) {
  Messages messages(size_);
  messages.front() = std::move(message);
  collect(messages);
  is_failure_shared_ = true;  // and it stays so if one of the next two steps throws
  strip_kinds(messages, kind);
  Messages replies = decide(messages);
  is_failure_shared_ = false;
  if (size_ > 1) reply(kind, replies);
  return std::move(replies.front());
}

void Rounds::collect(Messages& messages) {
  std::vector<int> awaited = followers();
  const auto have_all_come = [&] {
    if (round_ == 0) missing_ = awaited;  // a rank that has not joined will say no goodbye
    Group::Values arrived =
        round_ == 0 ? peek_and_welcome(awaited)
                    : mailbox_->peek(keys_->messages(round_, awaited), hooks_.rendezvous_poll);
    for (std::size_t i = 0; i < awaited.size(); ++i) {
      if (auto& message = arrived[i]) messages[awaited[i]] = std::move(*message);
    }
    awaited = ranks_without(arrived, awaited);
    return awaited.empty();
  };
  try {
    wait_until(have_all_come, hooks_.poll);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut) fail_for_missing(awaited);
    throw;
  }
  missing_.clear();
}

Group::Values Rounds::peek_and_welcome(const std::vector<int>& ranks) {
  Group::Keys hellos;
  std::ranges::transform(ranks, std::back_inserter(hellos), SessionKeys::hello);
  // The hellos are read first. A rank may post its message, fail, and say hello for its next call.
  // Whoever sees that hello then also sees the message, and does not welcome the rank again.
  const Group::Values nonces = mailbox_->peek(hellos, hooks_.rendezvous_poll);
  Group::Values arrived = mailbox_->peek(keys_->messages(round_, ranks), hooks_.rendezvous_poll);
  Group::Entries welcomes;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const auto& nonce = nonces[i];
    if (arrived[i] || !nonce || *nonce == welcomed_nonces_[ranks[i]]) continue;
    welcomed_nonces_[ranks[i]] = *nonce;
    welcomes.emplace_back(SessionKeys::welcome(*nonce), keys_->id());
    spent_keys_.push_back(SessionKeys::welcome(*nonce));
  }
  mailbox_->post(welcomes, hooks_.rendezvous_poll);
  return arrived;
}

void Rounds::reply(RoundKind kind, Messages& replies) {
  Group::Entries entries;
  if (kind == RoundKind::GatherScatter) {
    for (std::string& key : keys_->replies(round_, followers())) {
      entries.emplace_back(std::move(key), std::move(replies.at(entries.size() + 1)));
    }
  } else {
    entries.emplace_back(keys_->common_reply(round_), replies.front());
  }
  mailbox_->post(entries, hooks_.rendezvous_poll);
  // Every follower has posted in this round, and so has read its reply of the round before.
  std::ranges::move(keys_->messages(round_, followers()), std::back_inserter(spent_keys_));
  mailbox_->erase(std::exchange(spent_keys_, {}), hooks_.rendezvous_poll);
  for (auto& entry : entries) spent_keys_.push_back(std::move(entry.first));
}

void Rounds::say_goodbye(const std::vector<int>& also_missing, const Group::Keys& also_erased) {
  if (keys_->id().empty()) return;
  succeeds([&] {
    const Poll poll = grace();
    if (rank_ != 0) {
      mailbox_->post({{keys_->goodbyes({rank_}).front(), ""}}, poll);
      return;
    }
    std::ranges::copy(also_missing, std::back_inserter(missing_));
    std::ranges::sort(missing_);
    std::vector<int> awaited;
    std::ranges::set_difference(followers(), missing_, std::back_inserter(awaited));
    const auto have_all_left = [&] {
      awaited = ranks_without(mailbox_->peek(keys_->goodbyes(awaited), poll), awaited);
      return awaited.empty();
    };
    wait_until(have_all_left, poll);
    std::ranges::copy(also_erased, std::back_inserter(spent_keys_));
    std::ranges::move(keys_->goodbyes(followers()), std::back_inserter(spent_keys_));
    mailbox_->erase(std::exchange(spent_keys_, {}), poll);
  });
  keys_->set_id("");
}

void Rounds::wait_until(const std::function<bool()>& done, const Poll& poll) const {
  const Clock::Duration start = clock_->now();
  while (!done()) {
    poll();
    // A fixed share of the wait so far: short waits stay short, and long ones spare the store.
    const auto share =
        std::min<Clock::Duration>((clock_->now() - start) / 16, limits::kPollInterval);
    clock_->sleep(std::max(share, request_spacing()));
  }
}

Clock::Duration Rounds::request_spacing() const {
  return std::max(limits::kShortestSleep, limits::kStoreTimePerLook * (rank_ == 0 ? 1 : size_));
}

Poll Rounds::grace() const {
  return [clock = clock_, end = clock_->now() + limits::kGrace] {
    if (clock->now() >= end) fail(ErrorCode::TimedOut, "the other ranks cannot be reached");
  };
}

std::vector<int> Rounds::followers() const {
  std::vector<int> ranks(size_ - 1);
  std::iota(ranks.begin(), ranks.end(), 1);
  return ranks;
}

void Rounds::fail_for_missing(std::vector<int> ranks) {
  is_failure_shared_ = true;
  missing_ = std::move(ranks);
  throw hooks_.missing_error(missing_);
}

}  // namespace shardkeep
