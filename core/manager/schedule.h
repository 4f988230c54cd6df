// Whether to save at a step, decided alike on all ranks although none waits for another.
//
// The first rank to reach a step decides for all, by claiming a key for it. A rank that has a
// signal, and finds its step decided, claims the next step that no rank has reached.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "manager/signal_watch.h"

namespace shardkeep {

class Schedule {
 public:
  /// With neither interval, every step is due.
  struct Rules {
    std::int64_t every_steps = 0;
    std::int64_t every_microseconds = 0;
    std::vector<int> signals = {};
    /// Whether note_preemption() may be called although there are no signals.
    bool expects_notice = false;

    static auto fields(auto& self) {
      return std::tie(self.every_steps, self.every_microseconds, self.signals, self.expects_notice);
    }
  };
  enum class Decision : std::uint8_t { Skip, Save, SaveAndStop };

  /// Collective. `group` has the session's ranks and no other schedule, and must outlive this
  /// object.
  Schedule(Session& session, Group& group, Rules rules);

  /// Every rank calls it with the same steps. For the same step twice in a row, the answer stands.
  /// SaveAndStop stands for all steps, until note_stop().
  Decision decide(std::int64_t step, const Poll& poll);

  /// Acts as if a signal had come. It is for a notice that a framework has caught.
  void note_preemption() { is_preempted_ = true; }
  /// All ranks have begun to save the step that was last decided.
  void note_save();
  /// The step that answers a signal is durable.
  void note_stop();

  /// The signals are watched from the first decision on, or between these calls.
  void watch();
  /// Returns a signal that no save has answered and that would have ended the process, or 0.
  int stop_watching();

 private:
  [[nodiscard]] static std::string key(std::int64_t turn) { return concat("schedule/", turn); }
  Decision agree(std::int64_t step, Decision wish, const Poll& poll);
  Decision claim(std::int64_t turn, std::optional<std::int64_t> step, Decision wish,
                 const Poll& poll);

  Group* group_;
  Clock* clock_;
  Rules rules_;
  std::optional<SignalWatch> watch_;
  Clock::Duration last_save_;
  std::optional<std::pair<std::int64_t, Decision>> last_;
  int signal_ = 0;  // the last that came to this rank
  bool is_preempted_ = false;
  bool must_stop_ = false;
  std::int64_t turn_ = 0;
  std::int64_t passed_by_all_ = 0;
  std::int64_t erased_ = 0;
};

}  // namespace shardkeep
