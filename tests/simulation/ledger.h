// What the callers of save were told, and so what a load owes them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "events.h"
#include "manager/history.h"

namespace shardkeep::simulation {

/// Methods that judge return what is wrong, or "". Without a manager, every save is of step 0.
class Ledger {
 public:
  struct Save {
    int act = 0;
    int job = 0;
    std::int64_t step = 0;
    /// The version that the job had last restored or begun to save; 0 for none.
    int parent = 0;
    /// Empty until the call has returned on some rank.
    std::string id = {};
    /// What an evaluator was told that it had done.
    bool is_pinned = false;
    std::optional<double> metric = {};

    [[nodiscard]] bool is_acknowledged() const { return !id.empty(); }
  };
  struct Loaded {
    std::int64_t step = 0;
    std::string id;
    /// The version that was loaded. Nothing if the elements are not those of one save.
    std::optional<int> version;
  };

  /// Every rank calls these. Versions rise with each save of a job.
  void begin(int version, const Save& save);
  /// Returns whether it is the first to.
  bool acknowledge(int version, const std::string& id);
  /// A job has restored another version than the latest, and is about to train on from it.
  void begin_rollback(int job, int version);
  bool acknowledge_rollback(int job);

  Save& at(int version) { return saves_.at(version); }
  void note_damage(int version) { damaged_ = version; }
  /// A job has fallen back past it, and trained on.
  void note_damage_found() { is_damage_found_ = true; }
  /// The step of the save that was damaged on purpose, if there is one.
  [[nodiscard]] std::optional<std::int64_t> damaged_step() const;

  [[nodiscard]] bool owes_anything() const;
  [[nodiscard]] bool has_rollbacks() const;

  /// A load must give a whole save, and none that precedes one which `earlier` has acknowledged.
  [[nodiscard]] std::string judge_load(const Loaded& loaded, const Ledger& earlier) const;
  /// Where two jobs ran side by side: an acknowledged step must be listed, until a later one is and
  /// `keep` later ones were begun.
  [[nodiscard]] std::string judge_steps(const std::vector<std::int64_t>& listed, int keep) const;

  // Where one job ran at a time:

  /// What a restart may resume from: the last acknowledged save or rollback, or any begun since.
  /// Version 0 stands for a fresh start.
  [[nodiscard]] std::set<int> resumable() const;
  [[nodiscard]] bool may_resume_from_damage() const {
    return damaged_ != 0 && resumable().contains(damaged_);
  }
  /// An acknowledged step must be listed until `keep` later ones were begun from it, and a pinned
  /// one, or one that was found damaged, for good.
  [[nodiscard]] std::string judge_retention(const History& history, int keep) const;
  /// The step with `version` must be abandoned unless `latest` descends from it.
  [[nodiscard]] std::string judge_place(const Step& step, int version, int latest) const;

  /// Whether it was acknowledged, and no other save of its step was begun beside it or after.
  [[nodiscard]] bool is_last_word(int version) const;

  void count_load(int version, Counters& counters) const;
  void count_pruned(const std::vector<std::int64_t>& listed, Counters& counters) const;

 private:
  /// A moment at which the run's latest version may have changed.
  struct Move {
    int version = 0;
    /// For a rollback; otherwise it is a save.
    std::optional<int> job = {};
    bool is_acknowledged = false;
  };

  /// The higher steps on the way from `ancestor` to `descendant`; nothing if there is no such way.
  [[nodiscard]] std::optional<std::set<std::int64_t>> steps_between(int ancestor,
                                                                    int descendant) const;

  std::map<int, Save> saves_;
  std::vector<Move> moves_;
  int damaged_ = 0;
  bool is_damage_found_ = false;
};

}  // namespace shardkeep::simulation
