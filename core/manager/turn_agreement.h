// How ranks agree on a step to save that no rule foretells: after a signal, or when the time is up.
//
// A turn is one step of the training loop, counted from the manager's first. Ranks may be several
// turns apart. Each rank has a thread that does the talking, so an ordinary turn makes no request.
//
// 1. A rank that wants a save sets an alarm key, which the thread of every rank reads now and then.
// 2. A thread that has a wish, or sees the alarm, holds its rank's loop at its next turn.
// 3. The threads take the highest of those turns, in a session of their own. No rank has passed it.
// 4. The loops go on, and all save at that turn.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "base/threads.h"
#include "communication/channel.h"
#include "communication/session.h"

namespace shardkeep {

/// What is to happen at a step. A higher decision overrules a lower.
enum class StepDecision : std::uint8_t { Skip, Save, SaveAndStop };

/// One rank's side. The methods are for the thread that trains.
class TurnAgreement {
 public:
  /// Starts the thread. All ranks pass the same `name`, which is new to `group`, and the same
  /// `first_step`. `group` must outlive this object.
  TurnAgreement(Group& group, const std::string& name, SessionOptions options,
                std::int64_t first_step);
  TurnAgreement(const TurnAgreement&) = delete;
  TurnAgreement& operator=(const TurnAgreement&) = delete;
  /// Tells the other ranks that this one takes no more turns, so that they agree on none.
  ~TurnAgreement();

  /// Takes the next turn, and returns what is agreed for it. It waits only while an agreement is
  /// under way, and throws if one has failed. After an agreed Save, each turn is one until
  /// note_save().
  StepDecision take_turn(bool wants_stop, const Poll& poll);

  /// All ranks have begun to save in the last turn. If `next_due` is set, this rank wishes for a
  /// save at that time of the clock.
  void note_save(std::optional<Clock::Duration> next_due);

 private:
  /// A rank's next turn and its wish, or the highest of each.
  using Proposal = std::pair<std::int64_t, StepDecision>;

  /// This rank's wish at present. Requires the lock.
  [[nodiscard]] StepDecision wish() const;
  [[nodiscard]] Clock::Duration look_interval() const;

  // The thread's side.
  void run(std::int64_t first_step);
  void compare_first_step(std::int64_t step);
  /// Returns when there is something to agree on, or false if this object is being destroyed.
  bool await_cause();
  void agree();
  /// Steps 1 and 3. Returns nothing if a rank has ended its loop.
  std::optional<Proposal> exchange(const Proposal& own);
  bool has_a_rank_left();
  void leave();

  Channel channel_;
  SessionOptions options_;
  int process_;
  Poll request_poll_;
  std::int64_t agreements_ = 0;  // only the thread uses it
  bool has_left_ = false;        // likewise

  std::mutex mutex_;
  std::unique_ptr<Condition> changed_;
  std::int64_t next_turn_ = 0;
  bool wants_stop_ = false;
  std::optional<Clock::Duration> due_;
  bool is_held_ = false;
  /// True once a rank has ended its loop, so that no turn is left which all will reach.
  bool is_over_ = false;
  std::atomic<bool> is_closing_ = false;
  std::set<std::int64_t> turns_to_save_;
  std::set<std::int64_t> turns_to_stop_;
  std::optional<Error> failure_;

  std::unique_ptr<ThreadSet> thread_;  // last, so that it ends before the rest goes
};

}  // namespace shardkeep
