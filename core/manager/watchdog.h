// Ends a process whose signal a manager has caught, when no save can come of it.
//
// A manager holds back SIGTERM until the step is saved. But a process that only reads has no step
// to save, and a rank whose peer has died can neither finish its step nor save it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/threads.h"
#include "group/session.h"
#include "manager/signal_watch.h"

namespace shardkeep {

/// It runs a thread of its own. Once any rank has a signal, every rank's watchdog posts heartbeats
/// and follows those of the next rank, so a slow step or save is never taken for a dead peer.
class Watchdog {
 public:
  /// The next rank on this rank's machine, whose death shows at once.
  struct Neighbour {
    int rank = 0;
    int process = 0;

    static auto fields(auto& self) { return std::tie(self.rank, self.process); }
  };
  /// Collective.
  static std::optional<Neighbour> find_neighbour(Session& session);

  /// `group` must outlive it, and have no keys but those of this manager.
  Watchdog(Group& group, std::vector<int> signals, std::optional<Neighbour> neighbour);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// The process has a training loop, which will answer a signal.
  void note_training();
  /// The step that answers the signal is durable, so the program may end in its own time.
  void note_stop() { has_stopped_ = true; }

  /// Throws if a signal has come and a rank has died.
  void require_peers() const;

 private:
  using Time = Clock::Duration;
  static constexpr int kNobody = -1;

  void run();
  void end_process_if_hopeless(Time now);
  void follow_peers(Time now);
  int find_dead_rank(Time now, const Poll& poll);

  Group* group_;
  std::optional<Neighbour> neighbour_;
  int process_;
  std::atomic<bool> is_training_ = false;
  std::atomic<bool> has_stopped_ = false;
  std::atomic<bool> is_closing_ = false;
  /// Set a little after the death is seen: a peer may simply have been the first to finish.
  std::atomic<int> lost_rank_ = kNobody;

  // Only its thread uses these.
  SignalWatch watch_;
  int signal_ = 0;
  Time signalled_at_{0};
  bool is_alarmed_ = false;
  Time next_look_{0};
  std::string last_heartbeat_;
  Time last_heartbeat_at_{0};
  int dead_rank_ = kNobody;
  Time dead_since_{0};

  std::unique_ptr<Crew> thread_;  // last, so that it ends before the rest goes
};

}  // namespace shardkeep
