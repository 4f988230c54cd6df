#include "communication/session.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/advice.h"

namespace shardkeep {
namespace {

std::string hello_key(int rank) { return concat("hello/", rank); }
std::string welcome_key(const std::string& nonce) { return "welcome/" + nonce; }

}  // namespace

Session::Session(Group& group, Call call, SessionOptions options)
    : group_(&group),
      rank_(group.rank()),
      size_(group.size()),
      mailbox_(group),
      call_(std::move(call)),
      options_(std::move(options)),
      deadline_(clock().now() + options_.timeout),
      next_abort_check_(clock().now() + limits::kShortestAbortCheckInterval),
      store_poll_([this] {
        options_.interrupt();
        options_.require_peers();
        follow_own_progress();
        check_deadline(", waiting for the rendezvous store, which rank 0 normally hosts");
      }),
      poll_([this] {
        options_.interrupt();
        options_.require_peers();
        follow_own_progress();
        follow_others_progress();
        check_stall();
        if (clock().now() >= std::min(next_abort_check_, deadline_)) check_abort();
        check_deadline("");
      }),
      last_poll_(clock().now()),
      next_heartbeat_(last_poll_ + (options_.timeout / limits::kHeartbeatsPerTimeout)) {}

std::vector<int> Session::followers() const {
  std::vector<int> ranks(size_ - 1);
  std::iota(ranks.begin(), ranks.end(), 1);
  return ranks;
}

/// One store serves all ranks, so the more there are, the less often each may ask it.
Clock::Duration Session::pause_between_looks() const {
  return std::max(limits::kShortestSleep, limits::kStoreTimePerLook * (rank_ == 0 ? 1 : size_));
}

void Session::start() {
  CallHistory& history = group_->history();
  if (history.in_call.exchange(true)) {
    fail("this rank is already in a save or load with the same group; let that one return first");
  }
  const std::int64_t number = history.next_number++;
  holds_group_ = true;
  while (!started_) {
    join();
    const JoinResult roll = gather(Arrival{call_, number, history.abandoned}, check_arrivals);
    if (std::ranges::count(roll.late, rank_) > 0) {
      id_.clear();  // the others go on, in a new session
      fail("the other ranks gave up on this call before this one made it",
           how_to_wait_longer("; "));
    }
    if (roll.number > std::numeric_limits<std::int64_t>::max() / 2) fail("a message is malformed");
    started_ = roll.late.empty();
    if (started_) history.next_number = roll.number + 1;
  }
  history.abandoned.clear();
}

Error Session::skip(const std::string& circumstance) {
  CallHistory& history = group_->history();
  ++history.next_number;
  if (std::ranges::none_of(history.abandoned,
                           [&](const Call& call) { return call.resembles(call_); }))
    history.abandoned.push_back(call_);
  return Error(concat("cannot ", call_.verb, " ", call_.resolved_path, ": ",
                      time_out(", " + circumstance).what()),
               {.code = ErrorCode::TimedOut, .rank = rank_, .path = call_.resolved_path});
}

void Session::join() {
  if (size_ == 1) return;
  round_ = 0;
  id_.clear();
  const std::string nonce = to_hex(clock().random(), 16);
  if (rank_ == 0) {
    id_ = nonce;
    spent_.clear();
    welcomed_.assign(size_, "");
    return;
  }
  mailbox_.post({{hello_key(rank_), nonce}}, store_poll_);
  id_ = await(welcome_key(nonce));
  mailbox_.erase({hello_key(rank_)}, store_poll_);
}

Group::Values Session::peek_hellos(const std::vector<int>& ranks) {
  Group::Keys hellos;
  for (const int rank : ranks) hellos.push_back(hello_key(rank));
  return mailbox_.peek(hellos, store_poll_);
}

void Session::welcome(const std::vector<int>& ranks, const Group::Values& nonces,
                      const Group::Values& arrived) {
  Group::Entries welcomes;
  for (std::size_t i = 0; i < nonces.size(); ++i) {
    const auto& nonce = nonces[i];
    if (arrived[i] || !nonce || *nonce == welcomed_[ranks[i]]) continue;
    welcomed_[ranks[i]] = *nonce;
    welcomes.emplace_back(welcome_key(*nonce), id_);
    spent_.push_back(welcome_key(*nonce));
  }
  mailbox_.post(welcomes, store_poll_);
}

std::string Session::round(std::string message, Replies replies,
                           const std::function<Messages(const Messages&)>& decide) {
  note_progress();
  const std::string topic = std::to_string(round_);
  const std::string reply_topic = topic + "/reply";
  if (rank_ != 0) {
    mailbox_.post({{keys(topic, {rank_}).front(), std::move(message)}}, store_poll_);
    std::string reply =
        await(replies == Replies::Common ? key(reply_topic) : keys(reply_topic, {rank_}).front());
    ++round_;
    return reply;
  }
  const Messages messages = collect(std::move(message));
  blame_all_ = true;
  Messages decided = decide(messages);
  blame_all_ = false;
  if (size_ > 1) {
    Group::Entries entries;
    if (replies == Replies::Common) {
      entries.emplace_back(key(reply_topic), decided.front());
    } else {
      for (std::string& name : keys(reply_topic, followers())) {
        entries.emplace_back(std::move(name), std::move(decided.at(entries.size() + 1)));
      }
    }
    mailbox_.post(entries, store_poll_);
    for (std::string& name : keys(topic, followers())) spent_.push_back(std::move(name));
    mailbox_.erase(std::exchange(spent_, {}), store_poll_);
    for (auto& entry : entries) spent_.push_back(std::move(entry.first));
  }
  ++round_;
  return std::move(decided.front());
}

Session::Messages Session::collect(std::string own) {
  Messages messages(size_);
  messages.front() = std::move(own);
  std::vector<int> awaited = followers();
  try {
    wait_until([&] {
      if (!started_) missing_ = awaited;
      // In this order, as the hello of a rank that has arrived already is from its next call.
      const Group::Values nonces = round_ == 0 ? peek_hellos(awaited) : Group::Values{};
      Group::Values arrived = mailbox_.peek(keys(std::to_string(round_), awaited), store_poll_);
      if (round_ == 0) welcome(awaited, nonces, arrived);
      std::vector<int> rest;
      for (std::size_t i = 0; i < awaited.size(); ++i) {
        if (auto& message = arrived[i]) {
          messages[awaited[i]] = std::move(*message);
        } else {
          rest.push_back(awaited[i]);
        }
      }
      awaited = std::move(rest);
      return awaited.empty();
    });
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut) fail_for_missing(awaited);
    throw;
  }
  missing_.clear();
  return messages;
}

std::string Session::await(const std::string& key) {
  std::string message;
  try {
    wait_until([&] {
      auto found = std::move(mailbox_.peek({key}, store_poll_).front());
      if (found) message = std::move(*found);
      return found.has_value();
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::TimedOut) throw;
    std::vector<int> missing;
    succeeds([&] {
      if (id_.empty()) return;
      const Poll poll = grace();
      missing = without_message(std::to_string(round_), followers(), poll);
      // Once rank 0 has replied it erases the messages, and their absence means nothing.
      if (mailbox_.peek({key}, poll).front()) missing.clear();
    });
    fail_for_missing(missing.empty() ? std::vector{0} : missing);
  }
  return message;
}

void Session::wait_until(const std::function<bool()>& done, const Poll& poll) const {
  const Clock::Duration start = clock().now();
  while (!done()) {
    poll();
    // A fixed share of the wait so far: short waits stay short, and long ones spare the store.
    const auto share =
        std::min<Clock::Duration>((clock().now() - start) / 16, limits::kPollInterval);
    clock().sleep(std::max(share, pause_between_looks()));
  }
}

std::vector<int> Session::without_message(const std::string& topic, const std::vector<int>& ranks,
                                          const Poll& poll) {
  const Group::Values messages = mailbox_.peek(keys(topic, ranks), poll);
  std::vector<int> absent;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (!messages[i]) absent.push_back(ranks[i]);
  }
  return absent;
}

std::string Session::offer(std::string text, bool is_wanted) {
  const std::string name = key(concat(round_, "/offer"));
  const bool is_posted = gather(static_cast<int>(is_wanted && rank_ != 0), [&](const auto& all) {
    const bool is_asked_for = std::ranges::max(all) > 0;
    if (is_asked_for) mailbox_.post({{name, text}}, store_poll_);
    return is_asked_for;
  });
  if (rank_ != 0) return is_wanted ? await(name) : "";
  if (is_posted) spent_.push_back(name);
  return text;
}

void Session::barrier() {
  gather(true, [](const auto& /*arrivals*/) { return true; });
}

Link& Session::link() {
  if (!link_) link_ = group_->connect(key("link"), deadline_ - clock().now(), poll_);
  return *link_;
}

void Session::follow_own_progress() {
  if (!options_.waits_for_progress) return;
  const Clock::Duration now = clock().now();
  // A long time without a poll was spent in the caller's own code, and not in waiting.
  const bool was_busy = now - std::exchange(last_poll_, now) >
                        std::max<Clock::Duration>(options_.timeout / 2, limits::kGrace / 4);
  if (!has_progressed_.exchange(false) && !was_busy) return;
  deadline_ = now + options_.timeout;
  owes_heartbeat_ = true;
}

/// All ranks share one key. Each overwrites it now and then while it makes progress.
void Session::follow_others_progress() {
  const Clock::Duration now = clock().now();
  if (!options_.waits_for_progress || id_.empty() || now < next_heartbeat_) return;
  next_heartbeat_ = now + (options_.timeout / limits::kHeartbeatsPerTimeout);
  if (std::exchange(owes_heartbeat_, false)) {
    last_heartbeat_ = to_hex(clock().random(), 16);
    mailbox_.post({{key("heartbeat"), last_heartbeat_}}, store_poll_);
    return;
  }
  const std::string seen = mailbox_.peek({key("heartbeat")}, store_poll_).front().value_or("");
  if (std::exchange(last_heartbeat_, seen) != seen) deadline_ = now + options_.timeout;
}

std::string Session::how_to_wait_longer(const char* lead) const {
  return advice(options_.waits_for_progress ? Advice::RaiseProgressTimeout : Advice::RaiseTimeout,
                lead);
}

void Session::check_deadline(const char* circumstance) const {
  if (clock().now() >= deadline_) throw time_out(circumstance);
}

void Session::check_stall() {
  const auto lead = std::min<Clock::Duration>(options_.timeout / 8, limits::kGrace);
  if (!stall_reason_ || clock().now() < deadline_ - lead) return;
  const std::string stall_reason = stall_reason_();
  if (stall_reason.empty()) return;
  give_notice(
      time_out(", " + stall_reason));  // at once, as giving up on a silent server takes a while
  throw time_out(", " + stall_reason);
}

Error Session::time_out(const std::string& circumstance) const {
  return Error(concat("timed out after ", std::chrono::duration<double>(options_.timeout).count(),
                      " s", options_.waits_for_progress ? " without progress" : "", circumstance,
                      how_to_wait_longer("; if the work needs longer, ")),
               ErrorCode::TimedOut);
}

void Session::check_abort() {
  if (id_.empty()) return;
  const Clock::Duration now = clock().now();
  const Clock::Duration elapsed = now - (deadline_ - options_.timeout);
  const auto share = std::clamp<Clock::Duration>(elapsed / 4, limits::kShortestAbortCheckInterval,
                                                 limits::kLongestAbortCheckInterval);
  next_abort_check_ = now + std::max(share, 2 * pause_between_looks());
  if (const auto posted = mailbox_.peek({key("abort")}, store_poll_).front()) {
    abort_ = wire::decode<Abort>(*posted);
    throw Error(abort_->message);
  }
}

void Session::fail_for_missing(std::vector<int> ranks) {
  blame_all_ = true;
  missing_ = std::move(ranks);
  const std::string who = name_ranks(missing_);
  const ErrorDetails details{.code = ErrorCode::RankMissing,
                             .rank = missing_.empty() ? rank_ : missing_.front()};
  const double seconds = std::chrono::duration<double>(options_.timeout).count();
  if (!started_) {
    fail(details, who, " did not call ", call_.verb, " within ", seconds,
         " s, or had already given up", advice(Advice::ActAlone));
  }
  fail(details, who, " did not finish ", phase_, " within ", seconds,
       " s; look there for a crash or a hang", how_to_wait_longer(", or "));
}

void Session::warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(warning);
  }
}

void Session::count(std::int64_t bytes, Clock::Duration start) {
  bytes_ += bytes;
  busy_ += clock().now() - start;
}

Totals Session::finish() {
  const Totals totals = gather(std::pair(busy_.count(), bytes_), [](const auto& all) {
    Totals total{0, static_cast<int>(std::ranges::max_element(all) - all.begin())};
    for (const auto& [busy, bytes] : all) total.bytes += bytes;
    return total;
  });
  if (link_) succeeds([&] { link_->close(grace()); });
  say_goodbye();
  leave();
  return totals;
}

std::string Session::place_of_failure() const {
  return size_ == 1 || blame_all_ ? "" : concat("on rank ", rank_, ", while ", phase_, ": ");
}

void Session::allow_commit() {
  // A rank that failed before it arrived may have joined again, and its notice still stands.
  if (rank_ == 0) check_abort();
  if (abort_) throw Error(abort_->message);
  commit_allowed_ = true;
}

void Session::give_notice(const Error& error) {
  if (abort_) return;
  const std::string cause = error.what();
  ErrorDetails details = error.details();
  if (!blame_all_) details.rank = rank_;
  if (details.path.empty()) details.path = call_.resolved_path;
  Abort failure{
      concat("cannot ", call_.verb, " ", call_.resolved_path, ": ", place_of_failure(), cause),
      !commit_allowed_, missing_, std::move(details)};
  failure.missing.resize(std::min(missing_.size(), limits::kFailureBytes / 4));
  if (!id_.empty()) succeeds([&] { announce(failure, cause); });
  abort_ = std::move(failure);
}

Error Session::abandon(const Error& error) {
  give_notice(error);
  const Abort failure = abort_.value_or(Abort{});
  if (undo_ && (!commit_allowed_ || failure.rules_out_commit)) {
    const PollScope scope(grace());
    succeeds(std::exchange(undo_, nullptr));
  }
  std::vector<Call>& abandoned = group_->history().abandoned;
  if (holds_group_ && !started_ &&
      std::ranges::none_of(abandoned, [&](const Call& call) { return call.resembles(call_); })) {
    abandoned.push_back(call_);
  }
  missing_.insert(missing_.end(), failure.missing.begin(), failure.missing.end());
  say_goodbye();
  leave();
  return Error(failure.message, failure.details);
}

void Session::announce(Abort& failure, const std::string& cause) {
  // Of ranks that fail at once, one claims the key. All raise its failure, and so all react alike.
  failure.message.resize(std::min(failure.message.size(), limits::kFailureBytes));
  const std::string own = wire::encode(failure);
  const std::string first = mailbox_.claim(key("abort"), own, grace());
  if (first == own) return;
  // The first failure may well have caused this one, so it leads.
  failure = wire::decode<Abort>(first);
  if (failure.message.find(cause) == std::string::npos) {
    failure.message += concat("\nThen, ", place_of_failure(), cause);
  }
}

void Session::say_goodbye() {
  if (id_.empty()) return;
  succeeds([&] {
    const Poll poll = grace();
    if (rank_ != 0) {
      mailbox_.post({{keys("bye", {rank_}).front(), ""}}, poll);
      return;
    }
    std::ranges::sort(missing_);
    std::vector<int> awaited;
    std::ranges::set_difference(followers(), missing_, std::back_inserter(awaited));
    wait_until([&] { return (awaited = without_message("bye", awaited, poll)).empty(); }, poll);
    if (options_.waits_for_progress) spent_.push_back(key("heartbeat"));
    for (std::string& name : keys("bye", followers())) spent_.push_back(std::move(name));
    mailbox_.erase(std::exchange(spent_, {}), poll);
  });
  id_.clear();
}

void Session::leave() {
  link_.reset();
  if (std::exchange(holds_group_, false)) group_->history().in_call = false;
}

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

Totals Session::run(const std::function<void()>& work) {
  Totals totals;
  guard([&] {
    start();
    work();
    totals = finish();
  });
  return totals;
}

Poll Session::grace() const {
  return [this, end = clock().now() + limits::kGrace] {
    if (clock().now() >= end) fail("the other ranks cannot be reached");
  };
}

Group::Keys Session::keys(const std::string& topic, const std::vector<int>& ranks) const {
  Group::Keys names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(key(topic) + "/" + std::to_string(rank));
  return names;
}

}  // namespace shardkeep
