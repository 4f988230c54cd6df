// A session: one collective call, such as a save or a load, by all ranks of a Group.
//
// The ranks talk only through the Group's key-value store. A key that is absent at the deadline
// then names the rank at fault, which a collective library cannot do. Rank 0 coordinates, and the
// other ranks follow. Their messages take one of two routes, whose headers list their keys:
// direct_route.h, and for large jobs combined_route.h. These keys are common to both, where ID is
// the session's id and N counts the rounds:
//
//     key              posted by      value
//     ID/N/offer       rank 0         a text that only some ranks fetch
//     ID/heartbeat     any rank       a random number, which changes while any rank makes progress
//     ID/abort         any rank       the failure of the first rank that claims the key
//
// 1. Joining. Each follower learns the id from rank 0. The store may hold keys of an earlier call,
//    or of an earlier run of the job, but none that has this id. In round 0, rank 0 then checks
//    that all ranks make the same call (call.h).
// 2. Rounds. Every follower posts a message. Rank 0 waits for them all, decides, posts the reply,
//    and erases the keys that all have read (rounds.h). Barriers, broadcasts and the other typed
//    rounds below are each one such round.
// 3. Deadline. Each rank has its own, which every wait checks. Heartbeats can move it (deadline.h).
// 4. Failure. A rank that fails claims the abort key. All ranks watch that key, also while they
//    read or write, and all raise the failure that they find there (abort.h).
// 5. Leaving. After a success or a failure, each follower says goodbye. Rank 0 waits a short while
//    for that, because its process may host the store, and erases the remaining keys. The abort key
//    stays until the group's next call, for ranks that are slow to notice.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/limits.h"
#include "base/wire.h"
#include "communication/abort.h"
#include "communication/call.h"
#include "communication/call_progress.h"
#include "communication/deadline.h"
#include "communication/dedup_gather.h"
#include "communication/group.h"
#include "communication/mailbox.h"
#include "communication/rounds.h"

namespace shardkeep {

struct SessionOptions {
  /// The time for the whole call, unless `waits_for_progress`.
  Clock::Duration timeout = limits::kDefaultTimeout;
  /// Called during every wait. It throws to interrupt the call, as on Ctrl-C.
  Poll interrupt = [] {};
  Clock* clock = &Clock::system();
  /// If true, the call times out only once no rank has made progress for `timeout`.
  bool waits_for_progress = false;
  /// Throws if a rank is known to be dead. Unlike `interrupt`, it also applies in the background.
  Poll require_peers = [] {};
  /// Describes an exception that the caller's own code has thrown, for the other ranks.
  std::function<Error(const std::exception&)> translate = [](const std::exception& thrown) {
    return Error(thrown.what(), ErrorCode::Other);
  };
};

/// What all ranks together have read or written in a call.
struct Totals {
  std::int64_t bytes = 0;
  /// The rank that took longest over its own bytes.
  int slowest_rank = 0;
  /// What the ranks of a load have passed to each other, instead of reading it again.
  std::int64_t shared_bytes = 0;
  /// What a save has taken over from earlier steps, instead of writing it again.
  std::int64_t reused_bytes = 0;
  /// This rank's own.
  CallProgress::Phases phases = {};

  static auto fields(auto& self) {
    return std::tie(self.bytes, self.slowest_rank, self.shared_bytes, self.reused_bytes);
  }
};

/// One rank's side of a collective call. Its life is start(), the work, and finish(), or abandon()
/// as soon as any of them throws; run() does all that. One thread at a time may use it.
///
/// A collective method must be called by all ranks, in the same order. It throws what poll()
/// throws, except that a deadline which passes while it waits for a rank is ErrorCode::RankMissing.
class Session {
 public:
  /// Starts the clock for the deadline, and makes no request. `group` must outlive the session.
  Session(Group& group, Call call, SessionOptions options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { leave(); }

  [[nodiscard]] int rank() const { return group_->rank(); }
  [[nodiscard]] int size() const { return group_->size(); }
  [[nodiscard]] Clock& clock() const { return *options_.clock; }

  // ---- The life of a call ----

  /// Collective: waits for all ranks, and checks that they make the same call. Throws
  /// ErrorCode::Usage if this rank is in another call on the same group.
  void start();

  /// Collective: waits until all ranks have succeeded. Rank 0 returns last.
  Totals finish();

  /// Tells the other ranks of a failure, runs the undo step if that is safe, and ends the session.
  /// Returns the error to raise, which is the first that any rank has posted.
  Error abandon(const Error& error);

  /// Frees the group for its next call. finish(), abandon() and the destructor all do so.
  void leave();

  /// Runs a part of the call. Any failure abandons the session, and comes out as an Error.
  void guard(const std::function<void()>& work);

  /// Collective: start(), `work` and finish(), all within guard().
  Totals run(const std::function<void()>& work);

  /// Takes the place of start(), for a call whose deadline has passed while an earlier call still
  /// holds the group. The other ranks will not mistake this rank's next call for the skipped one.
  /// Returns the timeout to raise, whose message includes `circumstance`.
  Error skip(const std::string& circumstance);

  // ---- Rounds. All are collective, and take messages that base/wire.h can encode. ----
  //
  // A function that is passed to a round runs on rank 0 alone. If it throws, the ranks count as
  // being at fault together, unless the error names a rank.

  /// Returns once all ranks have called it.
  void barrier();

  /// Once all ranks have come, rank 0 calls `make`, and every rank gets its result.
  template <typename Make>
  auto broadcast(Make make) {
    return round(RoundKind::Broadcast, true, [&](const auto& /*arrivals*/) { return make(); });
  }

  /// Every rank gets the values of all, joined two at a time and in the order of the ranks.
  /// `combine` must be associative.
  template <typename Value, typename Combine>
  Value reduce(const Value& value, Combine combine) {
    return round(RoundKind::Reduce, value, [&](std::vector<Value> all) -> Value {
      return std::accumulate(all.begin() + 1, all.end(), Value(std::move(all.front())), combine);
    });
  }

  /// Every rank gets the highest of all ranks' values.
  template <typename Value>
  Value maximum(const Value& value) {
    return reduce(value, [](const Value& one, const Value& other) { return std::max(one, other); });
  }

  /// Every rank gets the distinct items of all ranks, sorted.
  template <typename Item>
  std::vector<Item> unite(const std::vector<Item>& items) {
    return round(RoundKind::Reduce, items, [](const auto& all) {
      std::set<Item> distinct;
      for (const std::vector<Item>& some : all) distinct.insert(some.begin(), some.end());
      return std::vector<Item>(distinct.begin(), distinct.end());
    });
  }

  /// Every rank gets the values of all, in the order of the ranks.
  template <typename Value>
  std::vector<Value> all_gather(const Value& value) {
    return round(RoundKind::AllGather, value, [](std::vector<Value> all) { return all; });
  }

  /// Rank 0 passes the vector of all ranks' messages to `decide`, and every rank gets the result.
  template <typename Message, typename Decide>
  auto gather(const Message& message, Decide decide) {
    return round(RoundKind::Gather, message, std::move(decide));
  }

  /// As gather(), but `decide` returns a vector with one reply for each rank.
  template <typename Message, typename Decide>
  auto gather_scatter(const Message& message, Decide decide) {
    using Reply = std::invoke_result_t<Decide, std::vector<Message>>::value_type;
    return wire::decode<Reply>(
        encoded_round(RoundKind::GatherScatter, wire::encode(message), [&](const auto& all) {
          Rounds::Messages replies;
          for (const Reply& reply : decide(decode_all<Message>(all))) {
            replies.push_back(wire::encode(reply));
          }
          return replies;
        }));
  }

  /// As gather(), but a part that several ranks have travels only once, and `decide` gets a
  /// DedupGather.
  ///
  /// In a first round, each rank sends the digests of its parts, and the parts at the positions in
  /// `own_parts`. If that leaves rank 0 without some part, a second round brings it. Afterwards
  /// `own_parts` has the positions that were needed, so a repeat of the call takes one round.
  template <typename Decide>
  auto gather_deduplicated(const DedupGather::Parts& parts, std::vector<int>& own_parts,
                           Decide decide) {
    if (rank() == 0) {
      own_parts.resize(parts.size());
      std::iota(own_parts.begin(), own_parts.end(), 0);
    }
    DedupGather gathered;
    auto [packed, reply] = gather(DedupGather::Offer::of(parts, own_parts), [&](auto offers) {
      const auto needed = gathered.find_own_parts(offers);
      std::optional<std::invoke_result_t<Decide, DedupGather>> decided;
      if (gathered.take_offered(std::move(offers), needed)) decided = decide(std::move(gathered));
      return std::pair(DedupGather::pack_own_parts(needed), std::move(decided));
    });
    own_parts = DedupGather::unpack_own_parts(packed, rank());
    if (reply) return std::move(*reply);
    DedupGather::Parts sent;
    for (const int position : own_parts) sent.push_back(parts.at(position));
    return gather(sent, [&](auto all) {
      gathered.receive(std::move(all));
      return decide(std::move(gathered));
    });
  }

  /// The same with nothing known of earlier calls. It takes one round if rank 0 has every part.
  template <typename Decide>
  auto gather_deduplicated(const DedupGather::Parts& parts, Decide decide) {
    std::vector<int> own_parts;
    return gather_deduplicated(parts, own_parts, std::move(decide));
  }

  /// A broadcast of rank 0's `text` to only the ranks that want it. Rank 0 gets its text back, and
  /// the other ranks that do not want it get "".
  std::string offer(std::string text, bool is_wanted);

  /// The connections for bulk bytes. The first call opens this rank's end.
  Link& link();
  /// Whether link() is worth using where it is not needed.
  [[nodiscard]] bool has_good_link() const {
    return group_->has_direct_links() && !group_->history().has_failed_to_link;
  }
  /// Drops the link, which has failed to connect. All ranks must call it together.
  void give_up_link();

  // ---- Waiting, and the deadline ----

  /// The Poll for any wait within the call. It throws once the deadline has passed
  /// (ErrorCode::TimedOut), the caller interrupts, or another rank has failed.
  [[nodiscard]] const Poll& poll() const { return poll_; }

  /// Calls `done`, ever less often, until it returns true. Throws what poll() throws.
  void wait_until(const std::function<bool()>& done) const { rounds_.wait_until(done, poll_); }

  /// The time until the deadline.
  [[nodiscard]] Clock::Duration remaining() const { return deadline_.remaining(); }

  /// Whether a fixed deadline has passed. A call that waits for progress is never overdue.
  [[nodiscard]] bool is_overdue() const {
    return !options_.waits_for_progress && deadline_.has_passed();
  }

  /// Records that this rank has moved some bytes. Any thread may call it.
  void note_progress() { deadline_.note_progress(); }

  /// Stops calling `interrupt`, for a call that goes on in the background.
  void ignore_interrupts() {
    options_.interrupt = [] {};
  }

  /// Sets a function that tells what holds this rank up, or "" if nothing does. A rank that is held
  /// up times out a little early, so that the others hear its reason and not just that it is late.
  void explain_delays(std::function<std::string()> stall_reason) {
    stall_reason_ = std::move(stall_reason);
  }

  // ---- What the caller is told ----

  /// Names what this rank does from now on, such as "writing data". The name appears in the message
  /// of a failure, and in the call's progress.
  void enter(std::string phase) { progress_.enter(std::move(phase)); }

  /// The progress, whose observer is called from poll().
  CallProgress& progress() { return progress_; }

  /// Appends `name` to the path that failures name, as when a run's root turns out to mean a step.
  void narrow_path(const std::string& name) { call_.resolved_path += "/" + name; }

  /// Collects warnings, each once. The caller shows them after the call, because a filter may turn
  /// a warning into an exception, which would strand the other ranks.
  void warn(const std::vector<std::string>& warnings);
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }

  /// Adds to the Totals that this rank has written or read so many bytes, from `start` until now.
  void count(std::int64_t bytes, Clock::Duration start);
  /// Adds to the Totals that this rank has got so many bytes from ranks that read them for it.
  void count_shared(std::int64_t bytes) { shared_bytes_ += bytes; }
  [[nodiscard]] std::int64_t shared_bytes() const { return shared_bytes_; }
  /// Adds to the Totals that this rank has taken over so many bytes from earlier steps.
  void count_reused(std::int64_t bytes) { reused_bytes_ += bytes; }

  // ---- Undoing a save that fails ----

  /// Sets the undo step. It runs only if the call fails while it is certain that nothing was or
  /// will be committed: before this rank's allow_commit(), or after another rank failed before its
  /// own.
  void on_failure(std::function<void()> undo) { undo_ = std::move(undo); }

  /// Keeps an object that the undo step uses alive for as long as the session.
  void keep_alive(std::shared_ptr<void> object) { kept_alive_.push_back(std::move(object)); }

  /// Declares that from now on a failure of this rank no longer rules out the commit. Throws if
  /// another rank is known to have failed, which rank 0 checks anew.
  void allow_commit();

 private:
  /// A round with one common reply.
  template <typename Message, typename Decide>
  auto round(RoundKind kind, const Message& message, Decide decide) {
    using Reply = std::invoke_result_t<Decide, std::vector<Message>>;
    return wire::decode<Reply>(encoded_round(kind, wire::encode(message), [&](const auto& all) {
      return Rounds::Messages{wire::encode(decide(decode_all<Message>(all)))};
    }));
  }

  template <typename Message>
  static std::vector<Message> decode_all(const Rounds::Messages& encoded) {
    std::vector<Message> messages;
    messages.reserve(encoded.size());
    for (const std::string& bytes : encoded) messages.push_back(wire::decode<Message>(bytes));
    return messages;
  }

  std::string encoded_round(RoundKind kind, std::string message, const Rounds::Decide& decide);

  /// The checks that both Polls make. They need no request to the key-value store.
  void check_locally();
  /// The body of poll().
  void check_all();
  /// Times out ahead of the deadline if this rank has a stall to report.
  void check_stall();
  /// Whether to read the abort key now. If the time for that has come, it sets the next.
  bool is_abort_check_due();
  [[nodiscard]] Clock::Duration abort_check_spacing() const;
  void check_abort();

  /// The ErrorCode::RankMissing for ranks that have not come by the deadline.
  [[nodiscard]] Error missing_error(const std::vector<int>& ranks) const;
  /// Completes the message and the details of this rank's failure, and posts it under the abort
  /// key. Does nothing if a failure is known already.
  void publish_failure(const Error& error);
  /// The start of the message of every failure: "cannot save PATH: ".
  [[nodiscard]] std::string failure_prefix() const;
  /// Says goodbye, and frees the group.
  void end(const std::vector<int>& missing_ranks);

  Group* group_;
  Call call_;
  SessionOptions options_;
  Mailbox mailbox_;
  SessionKeys keys_;
  Deadline deadline_;
  Poll rendezvous_poll_;  // see Rounds::Hooks
  Poll poll_;
  Rounds rounds_;
  AbortKey abort_;
  Clock::Duration next_abort_check_;
  std::unique_ptr<Link> link_;
  int dropped_links_ = 0;
  bool holds_group_ = false;
  bool has_started_ = false;

  CallProgress progress_;
  std::function<std::string()> stall_reason_;
  std::vector<std::string> warnings_;
  std::int64_t bytes_ = 0;
  std::int64_t shared_bytes_ = 0;
  std::int64_t reused_bytes_ = 0;
  Clock::Duration busy_time_{0};

  std::function<void()> undo_;
  std::vector<std::shared_ptr<void>> kept_alive_;
  bool commit_allowed_ = false;
};

}  // namespace shardkeep
