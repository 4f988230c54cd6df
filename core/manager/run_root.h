// A run's root as all ranks see it together: its history, and changes to it.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "communication/session.h"
#include "manager/root_reader.h"
#include "manager/tiers/drain_queue.h"

namespace shardkeep {

/// Where a step that is drained from a local tier comes from.
struct DrainOrigin {
  /// The step's id in that tier. Its id in the root will be higher.
  std::string id;
  /// What takes the place of the random digits in the new id. See tiers/tier_marks.h.
  std::uint64_t tag = 0;
};

/// The root of a run, for all ranks of a job.
///
/// Each directory has one owner, which reads and changes it: rank 0, and where hosts have private
/// directories one rank of each. Rank 0 joins their views, and makes all decisions.
///
/// The methods that take a session are collective. One thread uses it at a time.
class RunRoot {
 public:
  /// With `drain_queue`, which must outlive it, the directory is a run's local tier. Its history
  /// then includes what that queue knows of the root.
  RunRoot(StepStyle style, const Retention& retention, DrainQueue* drain_queue = nullptr)
      : style_(style), reader_(style, retention), drain_queue_(drain_queue) {}

  struct ScanOptions {
    /// A step that must be looked at, whatever the index says of it.
    std::optional<std::int64_t> focus = {};
    /// Whether the root is about to be changed, which must reach every copy of it.
    bool precedes_change = false;
    /// Whether this rank owns a directory, if a commit has just shown that. All pass it, or none.
    std::optional<bool> is_owner = {};
  };
  /// Reads the run's history anew.
  void scan(Session& session, Store& root, const ScanOptions& options);

  /// The history as of the last scan. The steps have their records on rank 0 alone.
  [[nodiscard]] const History& history() const { return history_; }
  /// The steps of this tier alone. Only rank 0 has them.
  [[nodiscard]] const History& stored() const {
    return drain_queue_ == nullptr ? history_ : local_history_;
  }
  /// The notes that the last scan found. Only rank 0 has them.
  [[nodiscard]] const std::vector<Note>& notes() const { return notes_; }
  /// On rank 0: an id above those of all steps and notes.
  [[nodiscard]] std::string next_id(Clock& clock) const;
  [[nodiscard]] std::string highest_id() const;
  [[nodiscard]] bool is_owner() const { return is_owner_; }

  struct NoteChanges {
    std::vector<std::string> added = {};
    std::vector<std::string> removed = {};

    static auto fields(auto& self) { return std::tie(self.added, self.removed); }
  };
  /// Writes and removes the notes that `choose` names on rank 0. When it returns, that is durable
  /// in every directory, and shows in the history after the next scan. Returns whether there were
  /// any.
  bool change_notes(Session& session, Store& root,
                    const std::function<NoteChanges()>& choose) const;

  struct Removal {
    std::vector<std::int64_t> removed;
    /// The first thing that kept a step from going, other than a pin.
    std::string failure;
  };
  /// Deletes the steps that `choose` names on rank 0, unless they are pinned by then.
  Removal remove(Session& session, Store& root,
                 const std::function<std::vector<std::int64_t>()>& choose);

  /// Chooses the id for a save of `step`, and notes in the root that the save has begun. If it is
  /// killed, that note proves which files are its leftovers. Throws if the note cannot be written.
  std::string announce_save(Session& session, Store& root, std::int64_t step,
                            const std::optional<DrainOrigin>& origin) const;
  /// Comes before the step's directory is changed, so that no index outlives what it says of it.
  void prepare_to_change(Store& root, std::int64_t step, Clock& clock);
  /// Writes the index, and removes the notes that no longer apply. It reports no failure, as they
  /// do no harm.
  void tidy(Session& session, Store& root);

 private:
  /// The notes that no longer apply, by the last scan.
  struct ObsoleteNotes {
    std::vector<std::string> names;
    /// The steps whose leftovers those notes accounted for, until they were deleted.
    std::vector<std::int64_t> cleared_steps;

    static auto fields(auto& self) { return std::tie(self.names, self.cleared_steps); }
  };

  std::optional<RootListing> claim_directory(Session& session, Store& root, bool precedes_change);
  void take_view(RootView joined);
  void forget_removed(const std::vector<std::int64_t>& retracted, const std::vector<Step>& gone);
  [[nodiscard]] ObsoleteNotes obsolete_notes() const;

  StepStyle style_;
  RootReader reader_;
  DrainQueue* drain_queue_;
  bool is_owner_ = false;
  /// Whether this rank has found that it sees rank 0's directory.
  bool follows_rank_0_ = false;
  History history_;
  History local_history_;
  std::vector<Note> notes_;
};

}  // namespace shardkeep
