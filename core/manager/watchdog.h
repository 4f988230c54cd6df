// Ends a process whose signal a manager has caught, when no save can come of it.
//
// A manager holds back SIGTERM until the step is saved. But a process that only reads has no step
// to save, and a rank whose peer has died can neither finish its step nor save it.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/threads.h"
#include "communication/session.h"
#include "manager/signal_watch.h"

namespace shardkeep {

/// A thread that watches for signals and dead ranks. Once any rank has a signal, every rank's
/// watchdog checks that the next process on its machine still runs, and that the next machine still
/// posts heartbeats. So a slow step or save is not taken for a dead peer.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  /// Whom one rank watches. A machine goes by its lowest rank.
  struct Neighbours {
    int machine = 0;
    int next_machine = 0;
    /// The next rank on this machine, and its process; 0 if that is not known.
    int rank = 0;
    int process = 0;

    static auto fields(auto& self) {
      return std::tie(self.machine, self.next_machine, self.rank, self.process);
    }
  };
  /// Collective.
  static Neighbours find_neighbours(Session& session);

  /// `group` must outlive it, and have no keys but those of this manager.
  Watchdog(Group& group, std::vector<int> signals, const Neighbours& neighbours);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// The process has a training loop, which will answer a signal.
  void note_training();
  /// Whether this thread is waiting for another job's next step. Meanwhile no training
  /// loop of this thread can answer a signal.
  static void note_waiting(bool is_waiting);

  /// Throws if a signal has come and a rank has died.
  void require_peers() const;

 private:
  using Time = Clock::Duration;
  static constexpr int kNobody = -1;

  void count_as_training(bool is_training);
  void run();
  void take_signal();
  void end_process_if_hopeless(Time now);
  void follow_peers();
  int find_dead_rank(const Poll& poll);

  Group* group_;
  Neighbours neighbours_;
  int process_;
  std::atomic<bool> is_training_ = false;
  std::atomic<bool> is_closing_ = false;
  /// Set a little after the death is seen: a peer may simply have been the first to finish.
  std::atomic<int> lost_rank_ = kNobody;

  // Only its thread uses these.
  SignalWatch watch_;
  int signal_ = 0;
  Time signalled_at_{0};
  /// When the process last had a training loop, since the signal came.
  Time trained_at_{0};
  bool is_alarmed_ = false;
  Time next_look_{0};
  std::string last_heartbeat_;
  /// Looks in a row that saw no new heartbeat, and that did not reach the store. They are counted
  /// and not timed, as this thread may itself have been kept waiting, for Python's GIL.
  int silent_looks_ = 0;
  int failed_looks_ = 0;
  int dead_rank_ = kNobody;
  Time dead_since_{0};

  std::unique_ptr<ThreadSet> thread_;  // last, so that it ends before the rest goes
};

}  // namespace shardkeep
