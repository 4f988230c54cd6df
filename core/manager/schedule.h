// Whether to save at a step, decided alike on all ranks.
//
// A number of steps is a rule that each rank applies by itself. A signal and a time come at
// different steps on different ranks, and so need an agreement (turn_agreement.h).
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "manager/signal_watch.h"
#include "manager/turn_agreement.h"

namespace shardkeep {

class Schedule {
 public:
  /// With no interval at all, every step is due.
  struct Rules {
    std::int64_t every_steps = 0;
    std::int64_t every_microseconds = 0;
    std::vector<int> signals = {};
    /// Whether note_preemption() may be called although there are no signals.
    bool expects_notice = false;
    /// Whether the manager has a local tier, on which all ranks must agree.
    bool has_local_tier = false;
    /// The local tier's intervals. They make further steps due, which are not meant for the root.
    std::int64_t local_every_steps = 0;
    std::int64_t local_every_microseconds = 0;

    static auto fields(auto& self) {
      return std::tie(self.every_steps, self.every_microseconds, self.signals, self.expects_notice,
                      self.has_local_tier, self.local_every_steps, self.local_every_microseconds);
    }
  };
  using Decision = StepDecision;

  /// Collective. `group` has the session's ranks, and must outlive this object. `name` is new to
  /// it, and `options` are for the agreements.
  Schedule(Session& session, Group& group, std::string name, SessionOptions options, Rules rules);

  /// Every rank calls it with the same steps. For the same step twice in a row, the answer stands.
  /// SaveAndStop stands for all steps, until note_stop().
  Decision decide(std::int64_t step, const Poll& poll);

  /// Acts as if a signal had come. It is for a notice that a framework has caught.
  void note_preemption() { is_preempted_ = true; }
  /// All ranks have begun to save the step that was last decided.
  void note_save();
  /// Returns whether the step of the last note_save() is meant for the root, and if so restarts the
  /// root's interval. With `is_wanted` it always is. The ranks' clocks may give different answers.
  bool take_turn_of_root(std::int64_t step, bool is_wanted);
  /// The step that answers a signal is durable.
  void note_stop();

  /// The signals are watched from the first decision on, or between these calls.
  void watch();
  /// Ends this rank's loop. Returns a signal that no save has answered and that would have ended
  /// the process, or 0.
  int stop_watching();

 private:
  [[nodiscard]] std::optional<Clock::Duration> next_due() const;

  Group* group_;
  std::string name_;
  SessionOptions options_;
  Rules rules_;
  std::optional<SignalWatch> watch_;
  Clock::Duration last_save_;
  Clock::Duration last_save_for_root_;
  std::optional<std::pair<std::int64_t, Decision>> last_;
  int signal_ = 0;  // the last that came to this rank
  bool is_preempted_ = false;
  bool must_stop_ = false;
  std::unique_ptr<TurnAgreement> agreement_;  // from the first decision on, if it needs one
};

}  // namespace shardkeep
