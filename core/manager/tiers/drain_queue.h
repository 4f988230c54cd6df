// Decides what to drain, which means to copy from the local tier to the root. Only rank 0's counts.
//
// The root gets the steps that are due there. If it falls behind, the newest takes the place of
// those before it. But a step is owed, and never skipped, if Retention::every or Retention::best
// would keep it, or if it replaces a step that the root has.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "manager/retention.h"
#include "manager/tiers/tier_history.h"

namespace shardkeep {

/// One round of a drain: notes that the root lacks, and a step if there is one to copy.
struct DrainTask {
  struct Save {
    std::int64_t step = 0;
    std::string id = {};
    std::optional<double> metric = {};

    static auto fields(auto& self) { return std::tie(self.step, self.id, self.metric); }
  };

  std::optional<Save> save = {};
  std::vector<std::string> notes = {};
  /// How often the step has been found damaged, so that another host's copy is read.
  int attempt = 0;

  static auto fields(auto& self) { return std::tie(self.save, self.notes, self.attempt); }
};

/// What the thread that saves and the thread that drains share. Any thread may call it.
class DrainQueue {
 public:
  /// `retention` is the root's. A root that keeps failing for `patience` is given up.
  DrainQueue(const Retention& retention, Clock& clock, Clock::Duration patience)
      : retention_(retention), clock_(&clock), patience_(patience) {}

  // ---- For the local tier ----

  [[nodiscard]] BeyondLocal beyond_local() const;
  /// Takes the run's history after a scan of the local tier.
  void update(const History& all, const std::vector<Note>& local_notes);
  /// Takes out of `expired` the steps that the root still needs. The others will not be drained.
  void spare_needed(std::vector<std::int64_t>& expired);
  /// See BeyondLocal::unusable.
  void note_unusable(const std::string& id);

  /// The root should get this step, or a later one.
  void request(std::int64_t step);
  /// The root must get this very step of the last update() next, even if it has had it before.
  void demand(const Step& step);
  /// The number of the drain that is running, or that should now begin. Nothing if there is no
  /// work.
  std::optional<std::int64_t> begin_or_continue();

  /// A failure that ended a drain, and that the caller has not been told of. To take it restarts
  /// the time for which failures are retried.
  std::optional<Error> take_failure();
  /// Why the last task that failed did so.
  [[nodiscard]] std::optional<Error> last_failure() const;
  std::vector<std::string> take_warnings();

  // ---- For the drain ----

  /// Takes the root's history after a scan or a change.
  void note_root(const History& root, const std::vector<Note>& notes);
  /// The ids of the local saves that are new since the last call, by their steps.
  std::map<std::int64_t, std::string> take_local_saves();
  /// The next task, or nothing if the drain is over.
  std::optional<DrainTask> next();
  void note_success();
  void warn(const std::vector<std::string>& warnings);
  /// The task has failed, or the ranks could not meet for it. With `ends`, so does the drain.
  void note_failure(const Error& error, bool ends);

 private:
  /// A step of the live line that is local, and not in the root.
  struct Candidate {
    DrainTask::Save save;
    /// Whether it may not be skipped.
    bool is_owed = false;
  };

  // The caller of the next three methods must hold `mutex_`.
  [[nodiscard]] const Candidate* choose_step() const;
  [[nodiscard]] std::vector<Note> notes_to_forward() const;
  /// Takes a save off the candidates for good, as it has been drained or never can be.
  void settle(const std::string& id);

  Retention retention_;
  Clock* clock_;
  Clock::Duration patience_;

  mutable std::mutex mutex_;
  BeyondLocal beyond_;
  std::vector<Candidate> candidates_;  // in ascending order
  /// The local tier's notes, but for those that have been forwarded since the last update().
  std::vector<Note> notes_;
  std::map<std::int64_t, std::string> local_saves_;
  /// The ids of candidates that have been drained, or never can be.
  std::set<std::string> settled_;
  std::optional<std::int64_t> requested_;
  /// The id of the save that demand() was last called for.
  std::string demanded_;

  std::int64_t drains_ = 0;
  bool is_running_ = false;
  std::optional<DrainTask> task_;
  /// The id of the save that was last found damaged, and how often.
  std::pair<std::string, int> damage_;
  std::optional<Clock::Duration> failing_since_;
  /// Set from a failure that ends the drain until next() has told the ranks.
  bool is_given_up_ = false;
  std::optional<Error> last_failure_;
  std::optional<Error> unseen_failure_;
  std::vector<std::string> warnings_;
};

}  // namespace shardkeep
