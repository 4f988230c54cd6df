// The changes that a manager makes to its run, each as a sequence of steps within one session.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "manager/run_root.h"
#include "manager/step_choice.h"
#include "save/save.h"

namespace shardkeep {

struct WriterOptions {
  StepStyle style = StepStyle::Native;
  Retention retention = {};
  /// The caller's choice, or Ranking::Default.
  Ranking ranking = Ranking::Default;
  /// Set if the writer's directory is a local tier. It must outlive the writer.
  DrainQueue* drain_queue = nullptr;
  /// See Stability::least_bytes.
  std::int64_t least_stable_bytes = limits::kLeastStableBytes;
};

/// What a step is made of: a planned save, or the same step in the local tier.
struct StepContents {
  /// Collective, as Save::write_and_commit() is.
  std::function<SaveResult(const StepStamp&)> write_and_commit;
  std::optional<double> metric = {};
  bool has_stable_files = false;
  std::optional<DrainOrigin> drained_from = {};
};

/// Writes to a run for one manager, and remembers where that manager stands in the run: what it has
/// restored, found damaged and saved. The methods that take a session are collective. One thread
/// uses it at a time.
class RunWriter {
 public:
  explicit RunWriter(const WriterOptions& options)
      : style_(options.style),
        retention_(options.retention),
        ranking_(options.ranking),
        drain_queue_(options.drain_queue),
        run_(style_, retention_, drain_queue_),
        changes_(options.least_stable_bytes) {}

  /// Reads the history. Throws if the run ranks its metric otherwise than the caller does.
  void scan(Session& session, Store& root, std::optional<std::int64_t> focus = {});
  /// The history as of the last scan, with the caller's ranking and the damage that this manager
  /// has found.
  [[nodiscard]] History history() const;
  /// Like history(), but with only the damage that the run records. A restore finds the rest anew.
  [[nodiscard]] History recorded_history() const;
  [[nodiscard]] bool is_unfinished(std::int64_t step) const;
  [[nodiscard]] bool is_owner() const { return run_.is_owner(); }
  [[nodiscard]] const std::vector<Note>& notes() const { return run_.notes(); }
  /// What the next save's plan should go by. Any thread may call it.
  [[nodiscard]] Stability stability() const { return changes_.stability(); }

  /// The manager goes on from what the last scan saw. Any step that appears later, and that it did
  /// not save itself, shows that another manager is writing to the root.
  void accept_history();
  /// Counts the local tier's saves as this manager's own. If one then appears in the root, that is
  /// no sign of another manager, whichever process has drained it.
  void accept_saves(const std::map<std::int64_t, std::string>& ids_by_step);

  // The remember_ methods change only this object. The record_ methods write notes to the root.

  /// Remembers that a step has been loaded to train on from. If it is not the latest, that may be a
  /// rollback.
  void remember_restored(std::int64_t step);
  /// Remembers that a step has been loaded, for any purpose.
  void remember_loaded(std::int64_t step);
  void remember_damaged(std::int64_t step);
  /// Tells every reader of the run that a step is damaged, so that it no longer counts for any.
  void record_damage(Session& session, Store& root, const Step& step);

  /// Remembers that the training loop has reached `step`. Returns whether record_restore() is due,
  /// which it is at most once after each restore.
  bool remember_training(std::int64_t step);
  /// Whether no step has shown yet if the last restore was a rollback.
  [[nodiscard]] bool is_restore_undecided() const { return rollback_ && !rollback_->is_confirmed; }
  /// Writes down the rollback and the damage of the last restore, so that a restart respects them.
  void record_restore(Session& session, Store& root);

  /// Commits `step`, and deletes what is no longer kept.
  SaveResult save(Session& session, Store& root, std::int64_t step, const StepContents& contents);
  /// Gives the root these notes of the local tier, which all ranks pass.
  void adopt_notes(Session& session, Store& root, const std::vector<std::string>& names);

  void set_pinned(Session& session, Store& root, std::int64_t step, bool is_pinned);
  /// Throws unless the last scan shows that remove() may delete the step.
  void require_removable(Store& root, std::int64_t step) const;
  void remove(Session& session, Store& root, std::int64_t step);
  bool set_metric(Session& session, Store& root, std::int64_t step, std::optional<double> metric);

 private:
  /// A restore of another step than the latest.
  struct Rollback {
    Step target;
    std::int64_t latest = 0;
    /// Whether the manager had restored or saved the latest step before.
    bool was_at_latest = false;
    /// Whether the training loop has gone on from the target.
    bool is_confirmed = false;
  };

  void scan_to_change(Session& session, Store& root, std::optional<std::int64_t> focus);
  void require_same_ranking() const;
  [[nodiscard]] const Step& require_step(Store& root, std::int64_t step) const;
  [[nodiscard]] bool has_been_replaced(Session& session, Store& root, const Step& step) const;
  void sync_commit(Session& session, Store& root, const Step& step) const;
  void require_no_other_manager(std::int64_t above) const;
  void make_whole(Session& session, Store& root, std::int64_t step);
  void write_restore_notes(Session& session, Store& root);
  void make_room(Session& session, Store& root, std::int64_t step);
  [[nodiscard]] StepLabel label_for(std::int64_t step, std::optional<double> metric) const;
  [[nodiscard]] History stored_history() const;
  [[nodiscard]] History with_own_findings(History history) const;
  [[nodiscard]] std::vector<std::int64_t> expired_steps(std::int64_t newest) const;
  void prune(Session& session, Store& root, std::int64_t newest,
             std::optional<std::int64_t> spared);

  StepStyle style_;
  Retention retention_;
  Ranking ranking_;
  DrainQueue* drain_queue_;
  RunRoot run_;
  ChangeTracker changes_;
  KnownFiles known_files_;

  /// The step that the caller's state was last restored from or saved as.
  std::optional<std::int64_t> position_;
  std::optional<Rollback> rollback_;
  bool is_record_due_ = false;
  /// Steps that failed to load, and one that loaded although the run calls it damaged.
  std::map<std::int64_t, Step> damaged_;
  std::optional<Step> recovered_;
  /// The time of each step that was loaded, by which a late metric finds its save.
  std::map<std::int64_t, std::int64_t> loaded_;

  // To tell another manager's work from this one's. They matter on rank 0 alone.
  /// For each step, the last save of it that this manager knows of, even if it is gone by now: on a
  /// bucket, a request that lands late can bring back a manifest.
  std::map<std::int64_t, std::string> known_saves_;
  std::set<std::string> known_rollbacks_;
  /// The steps whose save by this manager failed, and may have committed all the same.
  std::set<std::int64_t> attempted_;
};

/// Throws if the step's directory holds what no save may replace. A pin counts only in a history
/// that `is_fresh`, as somebody may have lifted it since.
void require_replaceable(const History& history, std::int64_t step, bool is_fresh);

/// Throws as require_replaceable() does, and also if the run is beyond `step`.
void require_savable(const History& history, StepStyle style, std::int64_t step, bool is_fresh);

/// Collective. Throws unless all ranks ask for the same step.
void require_same_step(Session& session, const StepChoice& choice);

}  // namespace shardkeep
