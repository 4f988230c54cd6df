// The one entry point for the checkpoints of a long run. Python, the C++ library and the simulation
// all call it, and add only their own state.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "communication/channel.h"
#include "manager/run_writer.h"
#include "manager/save_queue.h"
#include "manager/schedule.h"
#include "manager/step_choice.h"
#include "manager/step_directory.h"
#include "manager/tiers/drainer.h"
#include "manager/watchdog.h"

namespace shardkeep {

/// A directory on each host that steps are saved to first, and drained from to the root. Its
/// intervals are in Schedule::Rules. It needs StepStyle::Native.
struct LocalTier {
  /// The directory's absolute path, which may differ between ranks.
  std::string path;
  StoreOpener open_store;
  /// How many of the newest steps it keeps, besides those that are waiting to be drained.
  std::int64_t keep = limits::kLocalSteps;
  /// Bytes of host memory for the buffers of a drain.
  std::int64_t memory = limits::kDefaultMemory;
  /// Called on the thread that drains, as it starts.
  std::function<void()> on_thread_start = [] {};
};

/// All ranks pass the same options.
struct ManagerOptions {
  /// The root's two paths, as in a Call.
  std::string typed_root;
  std::string resolved_root;
  StoreOpener open_store;
  std::optional<LocalTier> local = {};
  /// The options of each session that the manager makes.
  SessionOptions session = {};
  /// Whether another part of this process is still saving under the root.
  std::function<bool()> is_root_busy = [] { return false; };

  StepStyle style = StepStyle::Native;
  Retention retention = {};
  /// Ranking::Default takes the one that the run records.
  Ranking ranking = Ranking::Default;
  Schedule::Rules schedule = {};
  /// How many saves may be in the background at once.
  int pending_saves = 1;
  /// See Stability::least_bytes.
  std::int64_t least_stable_bytes = limits::kLeastStableBytes;
};

struct SaveRequest {
  /// Save although the step is not due, and count it as due in the root.
  bool is_forced = false;
  /// The step that answers a signal is saved in the foreground in any case.
  bool is_in_background = true;
};

struct RestoreRequest {
  StepChoice step = {};
  /// Whether to go on to the step before a damaged one, with a warning.
  bool falls_back = false;
  /// Whether a root with nothing like a checkpoint in it is a new run, and no error.
  bool may_be_new = false;
  /// Applies in place of the manager's timeout.
  std::optional<Clock::Duration> timeout = {};
};

/// How far an evaluator has got, and what it waits for.
struct Follower {
  /// Only higher steps are of interest.
  std::optional<std::int64_t> after = {};
  /// How long to wait for each new step. Without it, for ever.
  std::optional<Clock::Duration> patience = {};
  bool falls_back = false;

  // The manager sets these.
  /// The number and the time of each step that it has had.
  std::set<std::pair<std::int64_t, std::int64_t>> seen = {};
  std::optional<Clock::Duration> waiting_since = {};
  /// If there was no step: how long to sleep before asking again; nothing once patience has run
  /// out.
  std::optional<Clock::Duration> pause = {};
};

struct Restored {
  std::int64_t step = 0;
  Totals totals = {};
};

enum class Tier : std::uint8_t { Root, Local };

/// Collective. Loads the checkpoint in `directory` into the caller's state.
using StepLoader = std::function<void(std::int64_t step, const std::shared_ptr<Session>& session,
                                      const std::shared_ptr<Store>& directory, Tier tier)>;

/// Whether a load has failed for a fault of the checkpoint, so that another might load.
bool is_checkpoints_fault(ErrorCode code);

/// Saves the steps of a run, deletes old ones, and restores the right one after a restart.
///
/// Every rank makes the same calls in the same order, except for those marked "alone". A call
/// throws an Error on all ranks or on none. The manager has a queue and a channel of its own, so
/// its saves neither wait for other calls of the process nor hold them up.
class Manager : public std::enable_shared_from_this<Manager> {
 public:
  /// Reads the run's history within `session`, which is on `group`. That must outlive the manager,
  /// and the manager must be owned by a shared_ptr.
  Manager(Session& session, Group& group, ManagerOptions options);

  /// Whether save() would save this step.
  bool should_save(std::int64_t step);
  /// Saves the step, or returns nothing if it is not due. A save in the background returns once the
  /// snapshot is taken, with just the warnings so far, and `job` hears of its end.
  std::optional<SaveOutcome> save(std::int64_t step, const SaveRequest& request,
                                  const std::shared_ptr<SaveJob>& job);
  /// Alone. Waits for the saves in the background, and throws a failure that nobody has seen.
  void wait();
  /// With a local tier: returns once the root has the latest step, or throws. `patience` is how
  /// long to wait for the other ranks to call it, in place of the manager's timeout.
  void drain(std::optional<Clock::Duration> patience = {});
  /// Alone. Gives up a drain that is running. None can follow.
  void stop_draining();

  /// Chooses a step and has `load` read it. If retention deletes the step meanwhile, it chooses
  /// again. Returns nothing for a new run.
  std::optional<Restored> restore(const RestoreRequest& request, const StepLoader& load);
  /// Loads the lowest live step that `follower` has not had, if there is one. The caller does the
  /// waiting, so that the manager is free meanwhile.
  std::optional<Restored> follow(Follower& follower, const StepLoader& load);

  /// A pinned step is never deleted or replaced.
  void set_pinned(std::int64_t step, bool is_pinned);
  void remove(std::int64_t step);
  /// Gives a saved step a metric. False if the step is gone, or has been replaced since this
  /// manager loaded it.
  bool set_metric(std::int64_t step, std::optional<double> metric);

  /// Reads the history anew.
  void refresh();
  /// Alone. The history as of the manager's last call. With `is_fresh` it waits for the pending
  /// saves, and is read anew if the job has no other rank. It shows the drains that have
  /// ended since.
  History history(bool is_fresh);
  /// Alone. What the calls so far have to warn of.
  std::vector<std::string> take_warnings();

  // Each of the next four is called alone.

  /// Catches the signals from now on, and not just from the first step.
  void watch_signals();
  /// Acts as if a signal had come. It is for a notice that a framework has caught.
  void note_preemption() { schedule_.note_preemption(); }
  /// Whether a signal has come, and its step is durable.
  [[nodiscard]] bool should_stop() const { return should_stop_; }
  /// Returns a signal that no save has answered and that would have ended the process, or 0.
  int stop_watching();

 private:
  class Turn;
  using Work = std::function<void(const std::shared_ptr<Session>&)>;

  /// What a call is about, and how long it may take.
  struct CallOptions {
    Tier tier = Tier::Root;
    std::optional<std::int64_t> step = {};
    /// As in Step, if another stack saved that step.
    std::string foreign_directory = {};
    /// Applies in place of the manager's timeout.
    std::optional<Clock::Duration> timeout = {};
    bool waits_for_progress = false;

    /// The name of the step's directory.
    [[nodiscard]] std::string directory(StepStyle style) const {
      return foreign_directory.empty() ? step_name(style, step.value_or(0)) : foreign_directory;
    }
  };
  using RootWork = std::function<void(Session&, Store&, RunWriter&)>;

  /// The tier that saves go to, and that `writer_` is for.
  [[nodiscard]] Tier first_tier() const { return drainer_ ? Tier::Local : Tier::Root; }
  [[nodiscard]] std::shared_ptr<Store> open_store(Tier tier, const std::string& name) const;
  [[nodiscard]] std::shared_ptr<Session> make_session(Group& channel, const char* verb,
                                                      const CallOptions& call);
  void await_queue(Session& session, std::size_t allowed);
  void await_all_saves();
  void require_no_unseen_failure();
  Totals call(const char* verb, const CallOptions& options, const Work& work);
  void call_on_root(const char* verb, const RootWork& work,
                    std::optional<Clock::Duration> timeout = {});
  void scan(Session& session, std::optional<std::int64_t> focus = {});
  void rescan_first_tier(std::optional<Clock::Duration> timeout = {});
  void collect_warnings(const std::vector<std::string>& warnings);
  void publish_history();

  Schedule::Decision decide(std::int64_t step);
  SaveOutcome write(Session& session, Store& root, std::int64_t step,
                    const SaveJob::Planned& planned, bool is_for_root);

  /// Overtaken means that the step was deleted or replaced while it was being read.
  enum class LoadResult : std::uint8_t { Loaded, Overtaken, Damaged };
  Restored load_step(const CallOptions& options, const StepLoader& load);
  LoadResult try_to_load(const Step& step, const StepLoader& load,
                         std::optional<Clock::Duration> timeout, Restored& restored,
                         Error& failure);
  void require_new_run(const RestoreRequest& request);
  void accept_restore(std::int64_t step, const std::vector<Error>& damage,
                      std::optional<Clock::Duration> timeout);

  // Only with a local tier. They are in manager_tiers.cc.
  void scan_tiers(Session& session, std::optional<std::int64_t> focus);
  void mend_local_step(Session& session, std::int64_t step, bool checks_all);
  std::optional<Restored> try_to_load_locally(const Step& step, const StepLoader& load,
                                              std::optional<Clock::Duration> timeout,
                                              Error& failure);
  void resume_draining();
  void drain_now(std::optional<std::int64_t> step, std::optional<Clock::Duration> patience = {});
  void remove_from_tiers(Session& session, std::int64_t step);

  ManagerOptions options_;
  Clock* clock_;
  int process_;
  /// The first is for the manager's own calls. With several pending saves, each has another.
  std::deque<Channel> channels_;
  Schedule schedule_;
  Watchdog::Neighbours neighbours_;
  std::shared_ptr<Watchdog> watchdog_;
  SaveQueue queue_;
  /// Null without a local tier.
  std::unique_ptr<Drainer> drainer_;
  /// Used by one call at a time: a pending save's, or else the caller's.
  RunWriter writer_;
  /// Whether a restore has yet to be followed by a step. No save is pending then.
  bool has_restored_ = false;
  /// Whether the root may lack what a restore has found or recorded in the local tier.
  bool must_resume_drain_ = false;
  std::int64_t background_saves_ = 0;
  std::atomic<bool> should_stop_ = false;
  /// The thread that is in a call.
  std::atomic<std::thread::id> caller_;

  std::mutex mutex_;  // for these two
  History history_;
  std::vector<std::string> warnings_;
};

}  // namespace shardkeep
