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
#include "manager/watchdog.h"

namespace shardkeep {

/// All ranks pass the same options.
struct ManagerOptions {
  /// The root's two paths, as in a Call.
  std::string typed_root;
  std::string resolved_root;
  /// Opens a directory in the root by its name, or the root for "". It makes no request.
  std::function<std::shared_ptr<Store>(const std::string& name)> open_store;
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
};

struct SaveRequest {
  /// Save although the step is not due.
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

/// Collective. Loads the checkpoint in `directory` into the caller's state.
using StepLoader = std::function<void(std::int64_t step, const std::shared_ptr<Session>& session,
                                      const std::shared_ptr<Store>& directory)>;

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
  /// saves, and is read anew if the job has no other rank.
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

  [[nodiscard]] std::shared_ptr<Session> make_session(Group& channel, const char* verb,
                                                      std::optional<std::int64_t> step,
                                                      std::optional<Clock::Duration> timeout = {});
  void await_queue(Session& session, std::size_t allowed);
  void await_all_saves();
  void require_no_unseen_failure();
  Totals call(const char* verb, std::optional<std::int64_t> step, const Work& work,
              std::optional<Clock::Duration> timeout = {});
  void call_on_root(const char* verb, const std::function<void(Session&, Store&)>& work,
                    std::optional<Clock::Duration> timeout = {});
  void collect_warnings(const std::vector<std::string>& warnings);
  void publish_history();

  Schedule::Decision decide(std::int64_t step);
  SaveOutcome write(Session& session, Store& root, std::int64_t step,
                    const SaveJob::Planned& planned);

  /// Overtaken means that the step was deleted or replaced while it was being read.
  enum class LoadResult : std::uint8_t { Loaded, Overtaken, Damaged };
  LoadResult try_to_load(const Step& step, const StepLoader& load,
                         std::optional<Clock::Duration> timeout, Restored& restored,
                         Error& failure);
  void require_new_run(const RestoreRequest& request);

  ManagerOptions options_;
  Clock* clock_;
  int process_;
  /// The first is for the manager's own calls. With several pending saves, each has another.
  std::deque<Channel> channels_;
  Schedule schedule_;
  Watchdog::Neighbours neighbours_;
  std::shared_ptr<Watchdog> watchdog_;
  SaveQueue queue_;
  /// Used by one call at a time: a pending save's, or else the caller's.
  RunWriter writer_;
  /// Whether a restore has yet to be followed by a step. No save is pending then.
  bool has_restored_ = false;
  std::int64_t background_saves_ = 0;
  std::atomic<bool> should_stop_ = false;
  /// The thread that is in a call.
  std::atomic<std::thread::id> caller_;

  std::mutex mutex_;  // for these two
  History history_;
  std::vector<std::string> warnings_;
};

}  // namespace shardkeep
