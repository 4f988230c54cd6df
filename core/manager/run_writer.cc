#include "manager/run_writer.h"

#include <algorithm>
#include <cmath>

#include "base/advice.h"
#include "base/contains.h"
#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "manager/step_directory.h"
#include "manager/tiers/tier_marks.h"
#include "manager/xla_marker.h"
#include "save/commit.h"
#include "save/reclaim.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

std::optional<double> if_finite(std::optional<double> metric) {
  return metric && std::isfinite(*metric) ? metric : std::nullopt;
}

bool is_chosen(Ranking ranking) {
  return ranking == Ranking::Lowest || ranking == Ranking::Highest;
}

[[noreturn]] void fail_for_pin(std::int64_t step) {
  fail(ErrorCode::Conflict, "step ", step, " is pinned; unpin it first");
}

/// What has to be done before a save has all the room that it should have.
struct DueCleanup {
  /// The steps with files of an interrupted save or deletion.
  std::vector<Step> untidy;
  /// If a crash kept older steps from being deleted: the newest one, and its manifest's id.
  std::optional<std::pair<std::int64_t, std::string>> newest;
  /// Whether a local tier has steps, and none of them is on the live line.
  bool has_only_abandoned = false;

  static auto fields(auto& self) {
    return std::tie(self.untidy, self.newest, self.has_only_abandoned);
  }
};

}  // namespace

void require_replaceable(const History& history, std::int64_t step, bool is_fresh) {
  const auto same = std::ranges::find(history.steps, step, &Step::number);
  if (same != history.steps.end()) {
    if (same->kind == Step::Kind::Misplaced) {
      fail(ErrorCode::Conflict, "the directory holds a copy of another step; move that away");
    }
    if (same->kind == Step::Kind::Linked) {
      fail(ErrorCode::Conflict,
           "the step is a link to a checkpoint elsewhere; remove the link, or save a later step");
    }
    if (same->is_pinned && is_fresh) {
      fail(ErrorCode::Conflict, "step ", step,
           " is pinned, and this save would replace it; unpin it, or copy it ",
           "elsewhere and delete it");
    }
  }
}

void require_savable(const History& history, StepStyle style, std::int64_t step, bool is_fresh) {
  require_replaceable(history, step, is_fresh);
  const std::vector<std::int64_t> live = history.newest_first();
  if (!traits_of(style).steps_ascend || live.empty() || live.front() <= step) return;
  fail(ErrorCode::Conflict, "step ", step, " is lower than step ", live.front(),
       ", which is there already", advice(Advice::RollBack));
}

void require_same_step(Session& session, const StepChoice& choice) {
  session.gather(std::pair(choice.kind, choice.number), [](const auto& all) {
    const auto other = std::ranges::find_if(all, [&](const auto& one) { return one != all[0]; });
    if (other == all.end()) return true;
    fail(ErrorCode::Mismatch, "rank 0 and rank ", other - all.begin(),
         " ask for different steps; pass the same on all");
  });
}

void RunWriter::scan(Session& session, Store& root, std::optional<std::int64_t> focus) {
  run_.scan(session, root, {.focus = focus});
  require_same_ranking();
}

void RunWriter::scan_to_change(Session& session, Store& root, std::optional<std::int64_t> focus) {
  run_.scan(session, root, {.focus = focus, .precedes_change = true});
  require_same_ranking();
}

void RunWriter::require_same_ranking() const {
  const Ranking recorded = run_.history().ranking;
  if (is_chosen(ranking_) && is_chosen(recorded) && ranking_ != recorded) {
    fail(ErrorCode::Mismatch, "the run ranks its metric by \"", ranking_name(recorded),
         "\", and not by \"", ranking_name(ranking_), "\"", advice(Advice::KeepRanking));
  }
}

bool RunWriter::is_unfinished(std::int64_t step) const {
  return std::ranges::any_of(run_.history().steps, [&](const Step& other) {
    return other.number == step && other.kind == Step::Kind::Unfinished;
  });
}

History RunWriter::recorded_history() const {
  History history = run_.history();
  if (!is_chosen(history.ranking)) history.ranking = ranking_;
  return history;
}

History RunWriter::history() const { return with_own_findings(run_.history()); }

/// Like history(), but of this tier alone. Only rank 0 has it.
History RunWriter::stored_history() const { return with_own_findings(run_.stored()); }

History RunWriter::with_own_findings(History history) const {
  if (!is_chosen(history.ranking)) history.ranking = ranking_;
  for (Step& step : history.steps) {
    const auto damaged = damaged_.find(step.number);
    if (damaged != damaged_.end() && damaged->second.time == step.time && step.is_listed()) {
      step.kind = Step::Kind::Damaged;
    }
  }
  return history;
}

void RunWriter::accept_history() {
  for (const Step& step : run_.history().steps) {
    if (step.is_listed()) known_saves_[step.number] = step.record.id;
  }
  for (const Note& note : run_.notes()) {
    if (note.kind == Note::Kind::Rollback) known_rollbacks_.insert(note.id);
  }
}

void RunWriter::accept_saves(const std::map<std::int64_t, std::string>& ids_by_step) {
  for (const auto& [step, id] : ids_by_step) known_saves_[step] = std::max(known_saves_[step], id);
}

/// On rank 0: throws if the last scan shows a rollback, or a step higher than `above`, that this
/// manager knows nothing of.
void RunWriter::require_no_other_manager(std::int64_t above) const {
  const auto fail_for = [](const char* deed, std::int64_t step) {
    fail(ErrorCode::Conflict, "another manager has ", deed, " step ", step,
         " under this root meanwhile; give each run ",
         "a root of its own, or go on from there with restore()");
  };
  for (const Step& step : run_.history().steps) {
    if (!step.is_counted() || step.number <= above || attempted_.contains(step.number)) continue;
    const auto known = known_saves_.find(step.number);
    if (known == known_saves_.end() || known->second < step.record.id)
      fail_for("saved", step.number);
  }
  for (const Note& note : run_.notes()) {
    // One that names no higher step only keeps an earlier rollback on record.
    const bool is_news = note.kind == Note::Kind::Rollback && note.highest_step > note.step;
    if (is_news && !known_rollbacks_.contains(note.id)) fail_for("gone back to", note.step);
  }
}

void RunWriter::remember_loaded(std::int64_t step) {
  damaged_.erase(step);
  loaded_[step] = run_.history().find(step)->time;
}

void RunWriter::remember_damaged(std::int64_t step) {
  damaged_[step] = *run_.history().find(step);
  is_record_due_ = true;
}

void RunWriter::record_damage(Session& session, Store& root, const Step& step) {
  scan_to_change(session, root, step.number);
  run_.change_notes(session, root, [&] {
    const Step* now = run_.history().find(step.number);
    if (now == nullptr || now->time != step.time) return RunRoot::NoteChanges{};
    const Note note{.kind = Note::Kind::Damaged,
                    .step = step.number,
                    .id = run_.next_id(session.clock()),
                    .save_id = now->record.id};
    return RunRoot::NoteChanges{.added = {note.name()}};
  });
  scan_to_change(session, root, step.number);
}

void RunWriter::remember_restored(std::int64_t step) {
  const Step& target = *run_.history().find(step);
  const std::vector<std::int64_t> live = run_.history().newest_first();
  const std::int64_t latest = live.empty() ? -1 : live.front();
  const bool was_at_latest = rollback_ ? rollback_->was_at_latest : position_ == latest;
  position_ = step;
  rollback_.reset();
  if (step != latest && traits_of(style_).steps_ascend) {
    rollback_ = {.target = target, .latest = latest, .was_at_latest = was_at_latest};
  }
  recovered_ = target.kind == Step::Kind::Damaged ? std::optional(target) : std::nullopt;
  is_record_due_ = rollback_ || recovered_ || !damaged_.empty();
}

/// Decides whether the last restore was a rollback. Say that the latest step is 500, and step 200
/// has been restored. If the caller goes on with step 201, it has gone back. If it was itself at
/// step 500 and goes on with 501, it has only read step 200, as for a teacher model.
bool RunWriter::remember_training(std::int64_t step) {
  if (rollback_ && !rollback_->is_confirmed) {
    const bool is_below_target = step < rollback_->target.number;
    if (is_below_target && step < rollback_->latest) return false;  // a save of it is refused
    const bool resumes_after_latest =
        step > rollback_->latest ||
        (step == rollback_->latest && step > rollback_->target.number + 1);
    if (is_below_target || (rollback_->was_at_latest && resumes_after_latest)) {
      position_ = rollback_->latest;
      rollback_.reset();
    } else {
      rollback_->is_confirmed = true;
    }
  }
  return std::exchange(is_record_due_, false) && (rollback_ || recovered_ || !damaged_.empty());
}

/// Gives a step back what an interrupted deletion may have taken: its .metadata, or its manifest on
/// some hosts. The step loads without them, but is not fit to be the run's latest.
void RunWriter::make_whole(Session& session, Store& root, std::int64_t step) {
  const StoreScope scope(session, root);
  const std::string id = session.broadcast([&] {
    require_no_other_manager(-1);
    const Step* target = run_.stored().find(step);
    const bool is_managed = target != nullptr && target->kind == Step::Kind::Managed;
    return is_managed ? target->record.manifest_id : "";
  });
  Subdirectory directory(root, step_name(style_, step));
  if (!id.empty()) finish_commit(session, directory, id, run_.is_owner());
}

/// Records the rollback and the damage that the last restore has shown, if rank 0 finds any.
void RunWriter::write_restore_notes(Session& session, Store& root) {
  if (rollback_ && rollback_->is_confirmed) make_whole(session, root, rollback_->target.number);
  const bool has_changed = run_.change_notes(session, root, [&] {
    require_no_other_manager(-1);
    RunRoot::NoteChanges changes;
    const std::string id = run_.next_id(session.clock());
    const auto add = [&](Note::Kind kind, const Step& step, std::int64_t highest_step) {
      const Note note{.kind = kind,
                      .step = step.number,
                      .id = id,
                      .save_id = step.record.id,
                      .highest_step = highest_step};
      changes.added.push_back(note.name());
    };
    // The rollback first. A restart would refuse to pass over a damaged step without it.
    if (rollback_ && rollback_->is_confirmed) {
      const std::vector<std::int64_t> listed = run_.history().listed();
      known_rollbacks_.insert(id);
      add(Note::Kind::Rollback, rollback_->target,
          std::max(rollback_->target.number + 1, listed.empty() ? 0 : listed.back()));
    }
    for (const auto& [number, step] : damaged_) {
      const Step* now = run_.history().find(number);
      if (now != nullptr && now->kind != Step::Kind::Damaged) add(Note::Kind::Damaged, step, 0);
    }
    for (const Note& note : run_.notes()) {
      const bool is_disproved =
          recovered_ && note.kind == Note::Kind::Damaged && note.is_about(*recovered_);
      if (is_disproved) changes.removed.push_back(note.name());
    }
    return changes;
  });
  if (rollback_ && rollback_->is_confirmed) rollback_.reset();
  damaged_.clear();
  recovered_.reset();
  if (has_changed) scan_to_change(session, root, std::nullopt);
}

void RunWriter::record_restore(Session& session, Store& root) {
  scan_to_change(session, root, std::nullopt);
  write_restore_notes(session, root);
}

void RunWriter::adopt_notes(Session& session, Store& root, const std::vector<std::string>& names) {
  scan_to_change(session, root, std::nullopt);
  std::vector<Note> rollbacks = parse_notes(names);
  std::erase_if(rollbacks, [](const Note& note) { return note.kind != Note::Kind::Rollback; });
  for (const Note& rollback : rollbacks) known_rollbacks_.insert(rollback.id);
  for (const Note& rollback : rollbacks) make_whole(session, root, rollback.step);
  run_.change_notes(session, root, [&] { return RunRoot::NoteChanges{.added = names}; });
  scan_to_change(session, root, std::nullopt);
}

SaveResult RunWriter::save(Session& session, Store& root, std::int64_t step,
                           const StepContents& contents) {
  const bool is_drained = contents.drained_from.has_value();
  scan_to_change(session, root, step);
  write_restore_notes(session, root);
  if (is_drained) {  // the local tier has checked its place in the run
    require_replaceable(run_.history(), step, /*is_fresh=*/true);
  } else {
    require_savable(run_.history(), style_, step, /*is_fresh=*/true);
  }
  const StepLabel label = label_for(step, contents.metric);
  if (!root.traits().is_bucket) make_room(session, root, step);
  std::optional<FileReuse> reuse;
  if (contents.has_stable_files) {
    reuse.emplace(root, step_name(style_, step), known_files_, session.broadcast([&] {
      return choose_reuse_sources(stored_history(), style_,
                                  {.number = step, .metric = label.metric}, retention_);
    }));
  }
  {
    const StoreScope scope(session, root);
    run_.prepare_to_change(root, step, session.clock());
  }
  const std::string id = run_.announce_save(session, root, step, contents.drained_from);

  attempted_.insert(step);
  const SaveResult saved = contents.write_and_commit({.label = label,
                                                      .proposed_id = id,
                                                      .records_file_crcs = drain_queue_ != nullptr,
                                                      .reuse = reuse ? &*reuse : nullptr,
                                                      .changes = &changes_});
  position_ = step;
  loaded_.erase(step);
  known_saves_[step] = saved.plan->id;
  if (saved.owns_directory && traits_of(style_).has_xla_marker) {
    const StoreScope scope(session, root);
    Subdirectory directory(root, step_name(style_, step));
    XlaMarker::write(directory, step, saved.plan->id, session.clock());
  }

  run_.scan(session, root, {.focus = step, .is_owner = saved.owns_directory});
  prune(session, root, step, std::nullopt);
  attempted_.erase(step);
  run_.tidy(session, root);
  return saved;
}

/// What the step's manifest is to say of its place in the run.
StepLabel RunWriter::label_for(std::int64_t step, std::optional<double> metric) const {
  const History history = this->history();
  StepLabel label{.step = step, .metric = if_finite(metric), .ranking = history.ranking};
  if (const Step* same = history.find(step); same != nullptr && same->is_live() && !metric) {
    label.metric = same->metric;
  }
  // A rollback has a note, but with this flag the step directories alone tell of it too. A local
  // tier always sets the flag, since a host that this job lacks may have higher steps.
  label.abandons_higher_steps =
      drain_queue_ != nullptr || std::ranges::any_of(history.steps, [&](const Step& other) {
        return other.number > step && other.is_abandoned;
      });
  return label;
}

/// Does what the saves before this one would have done, had they not been killed.
void RunWriter::make_room(Session& session, Store& root, std::int64_t step) {
  const StoreScope scope(session, root);
  const DueCleanup cleanup = session.broadcast([&] {
    const History history = stored_history();
    DueCleanup due;
    for (const Step& other : history.steps) {
      if (other.has_own_leftovers && other.number != step) due.untidy.push_back(other);
    }
    const std::vector<const Step*> counted = counted_steps(history, style_);
    const auto is_listed = [&](std::int64_t number) { return history.find(number) != nullptr; };
    if (counted.empty()) {
      due.has_only_abandoned = std::ranges::any_of(expired_steps(/*newest=*/-1), is_listed);
      return due;
    }
    const Step& newest = *counted.front();
    if (!newest.record.manifest_id.empty() &&
        std::ranges::any_of(expired_steps(newest.number), is_listed)) {
      due.newest = {newest.number, newest.record.manifest_id};
    }
    return due;
  });
  for (const Step& untidy : cleanup.untidy) {
    Subdirectory directory(root, step_name(style_, untidy.number));
    // A copy may have begun there since the scan.
    reclaim_directory(session, directory, run_.is_owner(), [&](const std::string& id) {
      return untidy.is_listed() ? id <= untidy.record.highest_id
                                : contains(untidy.record.data_ids, id);
    });
  }
  if (cleanup.has_only_abandoned) prune(session, root, /*newest=*/-1, step);
  if (!cleanup.newest) return;
  // Nothing goes on the strength of a commit that is not durable on every host.
  const auto& [number, id] = *cleanup.newest;
  Subdirectory directory(root, step_name(style_, number));
  if (finish_commit(session, directory, id, run_.is_owner())) prune(session, root, number, step);
}

/// On rank 0: the steps to delete now that `newest` is whole.
std::vector<std::int64_t> RunWriter::expired_steps(std::int64_t newest) const {
  std::vector<std::int64_t> expired = choose_expired(stored_history(), style_, newest, retention_);
  if (drain_queue_ != nullptr) drain_queue_->spare_needed(expired);
  return expired;
}

/// Deletes what retention no longer keeps now that `newest` is whole, except for the step `spared`.
void RunWriter::prune(Session& session, Store& root, std::int64_t newest,
                      std::optional<std::int64_t> spared) {
  const RunRoot::Removal removal = run_.remove(session, root, [&] {
    require_no_other_manager(newest);
    std::vector<std::int64_t> expired = expired_steps(newest);
    std::erase(expired, spared);
    return expired;
  });
  if (!removal.failure.empty() && !spared) {
    session.warn({"the step is saved, but old files remain: " + removal.failure});
  }
}

const Step& RunWriter::require_step(Store& root, std::int64_t step) const {
  candidate_steps(run_.history(), {StepChoice::Kind::Numbered, step}, root.path_of(""));
  return *run_.history().find(step);
}

/// Whether the step has been saved again, which a mount's cached listing may have hidden from a
/// scan.
bool RunWriter::has_been_replaced(Session& session, Store& root, const Step& step) const {
  const StoreScope scope(session, root);
  Subdirectory directory(root, step_name(style_, step.number));
  return session.broadcast([&] {
    return step.kind == Step::Kind::Managed && !step.record.manifest_id.empty() &&
           is_replaced(directory, step.record.manifest_id);
  });
}

/// Makes a step's commit durable. Its save may have failed, or may still be running, between the
/// manifest's rename and the sync that follows.
void RunWriter::sync_commit(Session& session, Store& root, const Step& step) const {
  const StoreScope scope(session, root);
  const std::string id = session.broadcast(
      [&] { return step.kind == Step::Kind::Managed ? step.record.manifest_id : ""; });
  if (id.empty() || !run_.is_owner()) return;
  Subdirectory directory(root, step_name(style_, step.number));
  sync_manifest(directory, id);
}

void RunWriter::set_pinned(Session& session, Store& root, std::int64_t step, bool is_pinned) {
  const auto notes_on_it = [&](Note::Kind kind) {
    std::vector<std::string> names;
    for (const Note& note : run_.notes()) {
      if (note.kind == kind && note.step == step) names.push_back(note.name());
    }
    return names;
  };
  const auto unpin = [&] {
    return RunRoot::NoteChanges{.removed = notes_on_it(Note::Kind::Pinned)};
  };
  const auto pin = [&] {
    const Step& target = require_step(root, step);
    if (target.is_pinned) return RunRoot::NoteChanges{};
    const Note note{.kind = Note::Kind::Pinned,
                    .step = step,
                    .id = run_.next_id(session.clock()),
                    .save_id = target.record.id};
    return RunRoot::NoteChanges{.added = {note.name()}};
  };
  scan_to_change(session, root, step);
  const Step& found = require_step(root, step);
  if (is_pinned) sync_commit(session, root, found);
  if (!(is_pinned ? run_.change_notes(session, root, pin)
                  : run_.change_notes(session, root, unpin)))
    return;
  scan_to_change(session, root, step);
  if (!is_pinned) return;

  // A deleter that looked for pins before this one was written has announced itself by now.
  const bool holds = session.broadcast([&] {
    const Step* target = run_.history().find(step);
    return target != nullptr && target->is_pinned && notes_on_it(Note::Kind::Deleting).empty();
  });
  if (holds && !has_been_replaced(session, root, *run_.history().find(step))) return;
  run_.change_notes(session, root, unpin);
  throw Error(concat("step ", step, " is being deleted or replaced, so it is too late to pin it"),
              ErrorCode::Stale);
}

void RunWriter::require_removable(Store& root, std::int64_t step) const {
  if (is_unfinished(step)) return;
  const auto same = std::ranges::find(run_.history().steps, step, &Step::number);
  if (same != run_.history().steps.end() && same->kind == Step::Kind::Misplaced) {
    fail(ErrorCode::Usage, root.path_of(step_name(style_, step)),
         " is a copy of another step, which no manager made; remove the directory yourself");
  }
  const Step& target = require_step(root, step);
  if (target.kind == Step::Kind::Linked) {
    fail(ErrorCode::Usage, "step ", step,
         " is a link to a checkpoint elsewhere; remove the link itself");
  }
  if (!target.foreign_directory.empty()) {
    fail(ErrorCode::Usage, "another program saved step ", step, "; remove ",
         root.path_of(target.foreign_directory), " yourself");
  }
  if (target.is_pinned) fail_for_pin(step);
}

void RunWriter::remove(Session& session, Store& root, std::int64_t step) {
  scan_to_change(session, root, step);
  require_removable(root, step);
  run_.change_notes(session, root, [&] {
    // Without the note, a restart would take the step from a local tier, and drain it again.
    const Step* target = run_.history().find(step);
    if (target == nullptr || !has_run_mark(list_checkpoint(root).others)) {
      return RunRoot::NoteChanges{};
    }
    const Note note{.kind = Note::Kind::Deleted,
                    .step = step,
                    .id = run_.next_id(session.clock()),
                    .save_id = target->record.id};
    return RunRoot::NoteChanges{.added = {note.name()}};
  });
  const RunRoot::Removal removal = run_.remove(session, root, [&] { return std::vector{step}; });
  if (!removal.failure.empty()) fail(ErrorCode::StorageFailed, removal.failure);
  if (removal.removed.empty()) fail_for_pin(step);
  run_.tidy(session, root);
}

bool RunWriter::set_metric(Session& session, Store& root, std::int64_t step,
                           std::optional<double> metric) {
  scan_to_change(session, root, step);
  const Step* target = run_.history().find(step);
  const auto loaded = loaded_.find(step);
  if (loaded == loaded_.end()) target = &require_step(root, step);
  if (target == nullptr || (loaded != loaded_.end() && loaded->second != target->time))
    return false;
  if (target->kind == Step::Kind::Linked) {
    fail(ErrorCode::Usage, "step ", step,
         " is a link to a checkpoint elsewhere; give it a metric in its own run");
  }
  if (has_been_replaced(session, root, *target)) return false;
  run_.change_notes(session, root, [&] {
    const Note note{.kind = Note::Kind::Metric,
                    .step = step,
                    .id = run_.next_id(session.clock()),
                    .save_id = target->record.id,
                    .ranking = history().ranking,
                    .metric = if_finite(metric)};
    RunRoot::NoteChanges changes{.added = {note.name()}};
    for (const Note& old : run_.notes()) {
      if (old.kind == Note::Kind::Metric && old.step == step) changes.removed.push_back(old.name());
    }
    return changes;
  });
  scan_to_change(session, root, step);
  return true;
}

}  // namespace shardkeep
