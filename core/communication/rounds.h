// The messages of a session, from its start to the goodbyes. communication/session.h explains the
// protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "communication/route.h"

namespace shardkeep {

/// What a round is for. Each message carries its kind, so that rank 0 can tell when the ranks are
/// not in the same round.
enum class RoundKind : std::uint8_t {
  Join,
  Barrier,
  Broadcast,
  Reduce,
  AllGather,
  Gather,
  GatherScatter,  // the only kind in which each rank gets a reply of its own
  Offer,
  Finish,
};

/// One rank's side of the rounds of a session, on messages that are plain bytes. Rank 0
/// coordinates, and the other ranks are its followers. A Route carries the messages.
class Rounds {
 public:
  using Messages = Route::Messages;
  /// Turns all ranks' messages into the one common reply, or into a reply for each rank.
  using Decide = std::function<Messages(const Messages&)>;

  /// How the session ends a wait.
  struct Hooks {
    /// Called between two requests of a wait for other ranks.
    Poll poll;
    /// Called while one request to the key-value store takes long. It must not use that store.
    Poll rendezvous_poll;
    /// Makes the error for the ranks that a wait still lacks at the deadline. There is at least
    /// one.
    std::function<Error(const std::vector<int>&)> missing_error;
  };

  /// The arguments must outlive the object.
  Rounds(Group& group, Mailbox& mailbox, SessionKeys& keys, Clock& clock, Hooks hooks);

  /// Gets a new session id, and starts the count of rounds anew. Rank 0 returns at once: it
  /// welcomes the followers while it waits for their messages of the next round.
  void join();

  /// Collective: one round. Returns this rank's reply. Only rank 0 calls `decide`. Throws
  /// ErrorCode::Mismatch on rank 0 if another rank is in another kind of round.
  std::string run(RoundKind kind, std::string message, const Decide& decide);

  /// Collective: see Session::offer().
  std::string offer(std::string text, bool is_wanted);

  /// Ends this rank's part, whatever the outcome, and throws no Error. A follower posts its
  /// goodbye. Rank 0 waits for the goodbyes of all that are not known to be missing, here or in
  /// `also_missing`, and then erases `also_erased` and the keys that are left. After a failure it
  /// leaves those that a slow rank may still use to the group's next call.
  void say_goodbye(bool has_failed, const std::vector<int>& also_missing,
                   const Group::Keys& also_erased);

  /// Calls `done`, ever less often, until it returns true. Calls `poll` in between.
  void wait_until(const std::function<bool()>& done, const Poll& poll) const {
    route_->wait_until(done, poll);
  }

  [[nodiscard]] Route& route() const { return *route_; }

  /// A Poll for the steps that end a call, which may run past its deadline. It throws once
  /// limits::kGrace has passed.
  [[nodiscard]] Poll grace() const;

  /// The ranks that have not joined, or that a wait has timed out on.
  [[nodiscard]] const std::vector<int>& missing() const { return missing_; }

  /// Whether a failure at this point is not this rank's own: it arose while rank 0 decided for all,
  /// or because other ranks are missing.
  [[nodiscard]] bool is_failure_shared() const { return is_failure_shared_; }

 private:
  /// A follower's side of a round.
  std::string follow(RoundKind kind, std::string message);
  /// Runs a follower's wait for rank 0, and names the ranks at fault if it times out.
  std::string await(const std::function<std::string()>& wait, const std::string& awaited_key);
  /// The ranks that a follower blames when its wait for `awaited_key` has timed out.
  std::vector<int> find_missing(const std::string& awaited_key);

  /// Rank 0's side of a round.
  std::string coordinate(RoundKind kind, std::string message, const Decide& decide);
  /// Waits until `messages` holds the message of every follower.
  void collect(Messages& messages);

  [[noreturn]] void fail_for_missing(std::vector<int> ranks);

  Group* group_;
  Mailbox* mailbox_;
  SessionKeys* keys_;
  Clock* clock_;
  Hooks hooks_;
  std::unique_ptr<Route> route_;

  int round_ = 0;
  std::vector<int> missing_;
  bool is_failure_shared_ = false;
  Group::Keys spent_keys_;  // on rank 0, the keys to erase once all ranks are in the next round
};

}  // namespace shardkeep
