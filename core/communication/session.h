// One call (a save or a load) that all ranks of a Group make together.
//
// Each rank posts a random nonce, and rank 0 answers under that nonce with a random session id,
// so no key from an earlier call or an earlier run of the job can be taken for a fresh one. The
// rest is rounds: every rank posts a message, and rank 0 replies. A rank that fails posts why
// under the session's abort key, which all others watch, also while they work.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/limits.h"
#include "base/wire.h"
#include "communication/call.h"
#include "communication/dedup_gather.h"
#include "communication/group.h"
#include "communication/mailbox.h"

namespace shardkeep {

struct SessionOptions {
  /// For the whole call, unless `waits_for_progress`.
  Clock::Duration timeout = limits::kDefaultTimeout;
  /// Throws to interrupt the call.
  Poll interrupt = [] {};
  Clock* clock = &Clock::system();
  /// If so, the call times out only once no rank has made progress for so long.
  bool waits_for_progress = false;
  /// Throws if a rank is known to be dead. Unlike `interrupt`, it also applies in the background.
  Poll require_peers = [] {};
  /// Describes an exception that the caller's own code has thrown, for the other ranks.
  std::function<Error(const std::exception&)> translate = [](const std::exception& thrown) {
    return Error(thrown.what());
  };
};

/// What all ranks together have moved.
struct Totals {
  std::int64_t bytes = 0;
  /// The one that took longest over its own part.
  int slowest_rank = 0;

  static auto fields(auto& self) { return std::tie(self.bytes, self.slowest_rank); }
};

/// Used from one thread at a time: start(), the work, then finish(), or abandon() if any of them
/// throws.
class Session {
 public:
  Session(Group& group, Call call, SessionOptions options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { leave(); }

  /// Waits for all ranks, and checks that they make the same call.
  void start();

  /// Waits until all ranks have succeeded. Rank 0 returns last, as it may host the store.
  Totals finish();

  /// Tells the other ranks of a failure, and returns the error to raise for it, which is the first
  /// that any rank has told of.
  Error abandon(const Error& error);

  /// Frees the group for its next call. finish(), abandon() and the destructor all do.
  void leave();

  /// In place of start(), for a call whose deadline has passed while an earlier one still holds the
  /// group. The other ranks will not mistake this rank's next call for it. Returns the error.
  Error skip(const std::string& circumstance);
  [[nodiscard]] bool is_overdue() const {
    return !options_.waits_for_progress && clock().now() >= deadline_;
  }

  /// Runs a part of the call. Any failure abandons the session, and comes out as an Error.
  void guard(const std::function<void()>& work);

  /// The whole life of a session around `work`. Every failure comes out as an Error.
  Totals run(const std::function<void()>& work);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Clock& clock() const { return *options_.clock; }

  /// Names what this rank does from now on, for messages: "writing data".
  void enter(std::string phase) { phase_ = std::move(phase); }

  /// From now on, messages name this entry of the call's path, as it is the one that is meant.
  void narrow_path(const std::string& name) { call_.resolved_path += "/" + name; }

  /// For a call that goes on in the background.
  void ignore_interrupts() {
    options_.interrupt = [] {};
  }

  /// Warnings are collected, each once, for the caller to show when the call cannot be harmed.
  void warn(const std::vector<std::string>& warnings);
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

  /// This rank has written or read so much, from `start` until now.
  void count(std::int64_t bytes, Clock::Duration start);

  /// This rank has moved some bytes. Any thread may call it.
  void note_progress() { has_progressed_.store(true, std::memory_order_relaxed); }

  /// Throws once the deadline has passed, the caller interrupts, or another rank has failed.
  [[nodiscard]] const Poll& poll() const { return poll_; }

  /// `trouble` tells what holds this rank up, if anything does. Such a rank times out a little
  /// early, so that the others hear its reason and not just that it is late.
  void explain_delays(std::function<std::string()> stall_reason) {
    stall_reason_ = std::move(stall_reason);
  }

  /// Calls `done`, ever less often, until it returns true.
  void wait_until(const std::function<bool()>& done) const { wait_until(done, poll_); }

  /// One round: rank 0 passes all ranks' messages to `decide`, and every rank gets the result.
  template <typename Message, typename Decide>
  auto gather(const Message& message, Decide decide) {
    using Reply = std::invoke_result_t<Decide, std::vector<Message>>;
    return wire::decode<Reply>(round(wire::encode(message), Replies::Common, [&](const auto& all) {
      return Messages{wire::encode(decide(decode_all<Message>(all)))};
    }));
  }

  /// One round in which `decide` returns a vector with a reply for each rank.
  template <typename Message, typename Decide>
  auto gather_scatter(const Message& message, Decide decide) {
    using Reply = std::invoke_result_t<Decide, std::vector<Message>>::value_type;
    return wire::decode<Reply>(round(wire::encode(message), Replies::Each, [&](const auto& all) {
      Messages replies;
      for (const Reply& reply : decide(decode_all<Message>(all))) {
        replies.push_back(wire::encode(reply));
      }
      return replies;
    }));
  }

  /// Two rounds, in which a part that several ranks have travels once. `decide` gets the
  /// DedupGather.
  template <typename Decide>
  auto gather_deduplicated(const DedupGather::Parts& parts, Decide decide) {
    DedupGather pool;
    DedupGather::Parts given;
    for (const int i : gather_scatter(DedupGather::digest(parts),
                                      [&](const auto& all) { return pool.ask(all); })) {
      given.push_back(parts.at(i));
    }
    return gather(given, [&](auto all) {
      pool.take(std::move(all));
      return decide(std::move(pool));
    });
  }

  /// One round. Rank 0's `text` travels only to the ranks that want it; the others get none.
  std::string offer(std::string text, bool is_wanted);

  /// Returns once all ranks have called it.
  void barrier();

  /// Once all ranks have come, rank 0 calls `make`, and every rank gets its result.
  template <typename Make>
  auto broadcast(Make make) {
    return gather(true, [&](const auto& /*arrivals*/) { return make(); });
  }

  /// Every rank gets the values of all, joined two at a time and in the order of the ranks.
  /// `combine` must be associative.
  template <typename Value, typename Combine>
  Value reduce(const Value& value, Combine combine) {
    return gather(value, [&](std::vector<Value> all) -> Value {
      return std::accumulate(all.begin() + 1, all.end(), Value(std::move(all.front())), combine);
    });
  }

  /// Every rank gets the highest of all ranks' values.
  template <typename Value>
  Value maximum(const Value& value) {
    return reduce(value, [](const Value& one, const Value& other) { return std::max(one, other); });
  }

  /// Every rank gets the values of all, in the order of the ranks.
  template <typename Value>
  std::vector<Value> all_gather(const Value& value) {
    return gather(value, [](std::vector<Value> all) { return all; });
  }

  /// All ranks must make their first call of this together.
  Link& link();

  /// `undo` runs if the call fails while it is certain that nothing was or will be committed.
  void on_failure(std::function<void()> undo) { undo_ = std::move(undo); }

  /// For something that `undo` uses, and that its maker would not keep for so long.
  void keep_alive(std::shared_ptr<void> thing) { kept_ = std::move(thing); }

  /// From here on, a failure on this rank no longer rules out the commit.
  void allow_commit();

 private:
  using Messages = std::vector<std::string>;
  enum class Replies : std::uint8_t { Common, Each };

  struct Abort {
    std::string message;
    bool rules_out_commit = false;
    std::vector<int> missing;
    ErrorDetails details;

    static auto fields(auto& self) {
      return std::tie(self.message, self.rules_out_commit, self.missing, self.details);
    }
  };

  template <typename Message>
  static std::vector<Message> decode_all(const Messages& encoded) {
    std::vector<Message> messages;
    messages.reserve(encoded.size());
    for (const std::string& bytes : encoded) messages.push_back(wire::decode<Message>(bytes));
    return messages;
  }

  [[nodiscard]] std::vector<int> followers() const;
  [[nodiscard]] Clock::Duration pause_between_looks() const;
  void join();
  Group::Values peek_hellos(const std::vector<int>& ranks);
  void welcome(const std::vector<int>& ranks, const Group::Values& nonces,
               const Group::Values& arrived);
  std::string round(std::string message, Replies replies,
                    const std::function<Messages(const Messages&)>& decide);
  Messages collect(std::string own);
  std::string await(const std::string& key);
  void wait_until(const std::function<bool()>& done, const Poll& poll) const;
  std::vector<int> without_message(const std::string& topic, const std::vector<int>& ranks,
                                   const Poll& poll);
  void follow_own_progress();
  void follow_others_progress();
  void check_deadline(const char* circumstance) const;
  [[nodiscard]] std::string how_to_wait_longer(const char* lead) const;
  [[nodiscard]] Error time_out(const std::string& circumstance) const;
  void check_stall();
  void give_notice(const Error& error);
  void check_abort();
  [[noreturn]] void fail_for_missing(std::vector<int> ranks);
  [[nodiscard]] std::string place_of_failure() const;
  void announce(Abort& failure, const std::string& cause);
  void say_goodbye();
  [[nodiscard]] Poll grace() const;
  [[nodiscard]] std::string key(const std::string& topic) const { return id_ + "/" + topic; }
  [[nodiscard]] Group::Keys keys(const std::string& topic, const std::vector<int>& ranks) const;

  Group* group_;
  int rank_;
  int size_;
  Mailbox mailbox_;
  Call call_;
  SessionOptions options_;
  Clock::Duration deadline_;
  Clock::Duration next_abort_check_;
  Poll store_poll_;  // the deadline and the interrupt, while the group is slow to answer
  Poll poll_;        // these, and the other ranks
  std::string phase_ = "starting";

  // Only if it waits for progress:
  std::atomic<bool> has_progressed_ = false;
  Clock::Duration last_poll_;
  Clock::Duration next_heartbeat_;
  bool owes_heartbeat_ = false;
  std::string last_heartbeat_;  // of any rank, as this one last saw it

  std::string id_;
  int round_ = 0;
  bool holds_group_ = false;
  bool started_ = false;
  std::vector<int> missing_;           // ranks that rank 0 need not wait for at the end
  std::vector<std::string> welcomed_;  // on rank 0, each rank's nonce
  Group::Keys spent_;                  // on rank 0, keys to erase once all have moved on
  std::unique_ptr<Link> link_;

  std::vector<std::string> warnings_;
  std::int64_t bytes_ = 0;
  Clock::Duration busy_{0};

  std::function<std::string()> stall_reason_;
  std::function<void()> undo_;
  std::shared_ptr<void> kept_;
  bool commit_allowed_ = false;
  bool blame_all_ = false;  // a failure now is about the ranks together, not about this one
  std::optional<Abort> abort_;
};

}  // namespace shardkeep
