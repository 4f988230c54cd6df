// The seam for how a session's messages travel between the followers and rank 0. There are two
// routes: direct_route.h, and for large jobs combined_route.h.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "communication/mailbox.h"
#include "communication/session_keys.h"

namespace shardkeep {

/// One rank's end of a route.
class Route {
 public:
  using Messages = std::vector<std::string>;

  /// What a route works with. All of it must outlive the route.
  struct Context {
    Group* group;
    Mailbox* mailbox;
    SessionKeys* keys;
    Clock* clock;
  };
  /// How a step is ended early.
  struct Polls {
    /// Called between two requests of a wait for other ranks.
    Poll waiting;
    /// Called while one request takes long. It must not use the key-value store.
    Poll requesting;
  };

  explicit Route(const Context& context) : context_(context) {}
  virtual ~Route() = default;

  // ---- A follower's side ----

  /// Waits for rank 0 to begin a session, and returns its id.
  virtual std::string await_id(const Polls& polls) = 0;
  virtual void post(int round, std::string message, const Polls& polls) = 0;
  /// Waits for this rank's reply. `is_own` tells that each rank gets another.
  virtual std::string await_reply(int round, bool is_own, const Polls& polls) = 0;
  /// The key that rank 0 sets when it has replied.
  [[nodiscard]] virtual std::string reply_key(int round, bool is_own) const = 0;

  // ---- Rank 0's side. Each method adds the keys that it has used to `spent`. ----

  /// Begins a session, and returns its id.
  virtual std::string begin(const Poll& poll) = 0;
  /// Looks once for the messages of `awaited`, and removes the ranks that have posted. When none is
  /// left, `messages` has theirs. In round 0 it also tells the id to those that ask for it.
  virtual void look(int round, std::vector<int>& awaited, Messages& messages, Group::Keys& spent,
                    const Poll& poll) = 0;
  /// Posts one reply for all, or one for each rank. It may move from all but the first.
  virtual void reply(int round, Messages& replies, bool are_own, Group::Keys& spent,
                     const Poll& poll) = 0;
  /// The keys under which the followers post in a round.
  [[nodiscard]] virtual Group::Keys message_keys(int round) const = 0;

  // ---- Any rank ----

  /// The followers whose messages of this round are not in the store.
  virtual std::vector<int> find_absent(int round, const Poll& poll) = 0;
  /// The least time between two requests of a wait. One store serves all ranks, so the more of
  /// them ask it, the less often each may.
  [[nodiscard]] virtual Clock::Duration request_spacing() const = 0;
  /// Whether reading the abort key is worth a request now.
  virtual bool may_have_failed(const Poll& /*poll*/) { return true; }
  /// Notes that set_up_hosts() has run.
  virtual void note_hosts() {}
  /// Notes that the session has failed.
  virtual void note_failure(const Poll& /*poll*/) {}

  /// Calls `done`, ever less often, until it returns true. Calls `poll` in between.
  void wait_until(const std::function<bool()>& done, const Poll& poll) const {
    wait_until(done, poll, request_spacing());
  }
  [[nodiscard]] std::vector<int> followers() const;
  /// Waits for the message under a key.
  [[nodiscard]] std::string await(const std::string& key, const Polls& polls) const;

 protected:
  void wait_until(const std::function<bool()>& done, const Poll& poll,
                  Clock::Duration spacing) const;

  /// A follower's part of the handshake: says hello with a nonce, and waits for the id under that.
  /// The store may hold keys of an earlier run of the job, but none with this nonce.
  [[nodiscard]] std::string ask_for_id(const Polls& polls) const;
  /// Rank 0's part: tells the id to each of `ranks` that has a nonce in `hellos`, unless it has
  /// been told under that one.
  void welcome(const std::vector<int>& ranks, const Group::Values& hellos, Group::Keys& spent,
               const Poll& poll);
  [[nodiscard]] Group::Values peek_hellos(const std::vector<int>& ranks, const Poll& poll) const;
  void forget_welcomes() { welcomed_nonces_.assign(group().size(), ""); }

  [[nodiscard]] Group& group() const { return *context_.group; }
  [[nodiscard]] Mailbox& mailbox() const { return *context_.mailbox; }
  [[nodiscard]] const SessionKeys& keys() const { return *context_.keys; }
  [[nodiscard]] Clock& clock() const { return *context_.clock; }

 private:
  Context context_;
  std::vector<std::string> welcomed_nonces_;  // on rank 0, the last nonce of each rank
};

}  // namespace shardkeep
