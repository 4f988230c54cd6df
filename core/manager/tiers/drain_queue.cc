#include "manager/tiers/drain_queue.h"

#include <algorithm>
#include <utility>

#include "base/contains.h"

namespace shardkeep {
namespace {

/// A copy that shares nothing with the original, for another thread.
std::optional<Error> detached(const std::optional<Error>& error) {
  return error ? std::optional(Error(error->what(), error->details())) : std::nullopt;
}

}  // namespace

BeyondLocal DrainQueue::beyond_local() const {
  const std::scoped_lock lock(mutex_);
  return beyond_;
}

void DrainQueue::update(const History& all, const std::vector<Note>& local_notes) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::int64_t> best = all.best_first();
  best.resize(std::min<std::size_t>(best.size(), retention_.best));
  candidates_.clear();
  std::set<std::string> still_settled;
  for (const Step& step : all.steps) {
    if (!step.is_local || !step.is_counted()) continue;
    local_saves_[step.number] = step.record.id;
    if (step.is_in_root || settled_.contains(step.record.id)) {
      // Once the root has had a step, its retention decides, and the step is not drained again.
      still_settled.insert(step.record.id);
      continue;
    }
    const Step* in_root = beyond_.root.find(step.number);
    const auto abandons_it = [&](const Note& note) {  // the root may not have heard of that yet
      return note.kind == Note::Kind::Rollback && note.step < step.number &&
             note.id > in_root->record.id;
    };
    // If such a step were skipped, a restore of its number would load the root's earlier save.
    const bool replaces =
        in_root != nullptr && in_root->is_live() && std::ranges::none_of(local_notes, abandons_it);
    const bool is_milestone = retention_.every > 0 && step.number % retention_.every == 0;
    candidates_.push_back(
        {.save = {.step = step.number, .id = step.record.id, .metric = step.metric},
         .is_owed = replaces || is_milestone || contains(best, step.number)});
  }
  settled_ = std::move(still_settled);

  notes_ = local_notes;
  // A request from before a rollback is for a step that the run has left.
  if (requested_ && requested_ > all.latest()) requested_.reset();
}

void DrainQueue::spare_needed(std::vector<std::int64_t>& expired) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(expired, [&](std::int64_t step) {
    const auto is_it_and_owed = [&](const Candidate& one) {
      return one.is_owed && one.save.step == step;
    };
    return (task_ && task_->save && task_->save->step == step) ||
           std::ranges::any_of(candidates_, is_it_and_owed);
  });
  std::erase_if(candidates_,
                [&](const Candidate& one) { return contains(expired, one.save.step); });
}

void DrainQueue::note_unusable(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  beyond_.unusable.insert(id);
}

void DrainQueue::request(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  requested_ = step;
}

void DrainQueue::demand(const Step& step) {
  const std::scoped_lock lock(mutex_);
  const Step* in_root = beyond_.root.find(step.number);
  const bool is_there = in_root != nullptr && in_root->time == step.time && in_root->is_counted();
  if (!step.is_local || !step.is_counted() || step.is_in_root || is_there) return;
  std::erase_if(candidates_, [&](const Candidate& one) { return one.save.step == step.number; });
  candidates_.push_back({.save = {.step = step.number, .id = step.record.id, .metric = step.metric},
                         .is_owed = true});
  demanded_ = step.record.id;
  std::ranges::sort(candidates_, {}, [](const Candidate& one) { return one.save.step; });
}

const DrainQueue::Candidate* DrainQueue::choose_step() const {
  if (candidates_.empty()) return nullptr;
  const auto demanded =
      std::ranges::find(candidates_, demanded_, [](const Candidate& one) { return one.save.id; });
  if (demanded != candidates_.end()) return &*demanded;
  const auto owed = std::ranges::find_if(candidates_, &Candidate::is_owed);
  if (owed != candidates_.end()) return &*owed;
  const Candidate& newest = candidates_.back();
  // A rollback may abandon all that the root has, so the root first gets a step of the new line.
  if (std::ranges::count(notes_to_forward(), Note::Kind::Rollback, &Note::kind) > 0) return &newest;
  if (!requested_ || newest.save.step < *requested_) return nullptr;
  const auto requested = std::ranges::find(candidates_, *requested_,
                                           [](const Candidate& one) { return one.save.step; });
  return requested == candidates_.end() ? &newest : &*requested;
}

/// The rollbacks that the root lacks, and the damage and late metrics of steps that it has.
std::vector<Note> DrainQueue::notes_to_forward() const {
  std::set<std::string> in_root;
  for (const Note& note : beyond_.root_notes) in_root.insert(note.name());
  std::vector<Note> missing;
  std::ranges::copy_if(notes_, std::back_inserter(missing), [&](const Note& note) {
    const Step* step = beyond_.root.find(note.step);
    const bool is_about_its_step =
        (note.kind == Note::Kind::Damaged || note.kind == Note::Kind::Metric) && step != nullptr &&
        note.is_about(*step);
    return (note.kind == Note::Kind::Rollback || is_about_its_step) &&
           !in_root.contains(note.name());
  });
  return missing;
}

std::map<std::int64_t, std::string> DrainQueue::take_local_saves() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(local_saves_, {});
}

std::optional<std::int64_t> DrainQueue::begin_or_continue() {
  const std::scoped_lock lock(mutex_);
  if (is_running_) return drains_;
  if (choose_step() == nullptr && notes_to_forward().empty()) return std::nullopt;
  is_running_ = true;
  failing_since_.reset();
  return ++drains_;
}

std::optional<DrainTask> DrainQueue::next() {
  const std::scoped_lock lock(mutex_);
  DrainTask task;
  for (const Note& note : notes_to_forward()) task.notes.push_back(note.name());
  if (const Candidate* chosen = choose_step()) {
    task.save = chosen->save;
    task.attempt = damage_.first == chosen->save.id ? damage_.second : 0;
  }
  is_running_ = !std::exchange(is_given_up_, false) && (task.save || !task.notes.empty());
  task_ = is_running_ ? std::optional(task) : std::nullopt;
  return task_;
}

void DrainQueue::note_root(const History& root, const std::vector<Note>& notes) {
  const std::scoped_lock lock(mutex_);
  beyond_.root = root;
  beyond_.root_notes = notes;
}

void DrainQueue::settle(const std::string& id) {
  settled_.insert(id);
  std::erase_if(candidates_, [&](const Candidate& one) { return one.save.id == id; });
}

void DrainQueue::note_success() {
  const std::scoped_lock lock(mutex_);
  failing_since_.reset();
  const std::optional<DrainTask> task = std::exchange(task_, std::nullopt);
  if (!task) return;
  std::erase_if(notes_, [&](const Note& note) { return contains(task->notes, note.name()); });
  if (!task->save) return;
  settle(task->save->id);
  if (requested_ <= task->save->step) requested_.reset();
}

void DrainQueue::note_failure(const Error& error, bool ends) {
  const std::scoped_lock lock(mutex_);
  last_failure_ = detached(error);
  const std::optional<DrainTask> task = std::exchange(task_, std::nullopt);
  const std::optional<DrainTask::Save> save = task ? task->save : std::nullopt;
  const ErrorKind kind = kind_of(error.code());

  // The local step is at fault, and not the root. A later step will do in its place.
  if (save && !ends && (kind == ErrorKind::Damaged || error.code() == ErrorCode::StepDeleted)) {
    damage_ = {save->id, task->attempt + 1};
    if (kind == ErrorKind::Damaged && damage_.second < limits::kSourcesTried) return;
    settle(save->id);
    if (kind == ErrorKind::Damaged) warnings_.push_back(concat(error.what(), "; it is skipped"));
    return;
  }

  const bool is_first = !failing_since_;
  if (is_first) failing_since_ = clock_->now();
  const bool may_pass = kind == ErrorKind::Storage || kind == ErrorKind::Other ||
                        error.code() == ErrorCode::Stale ||
                        error.code() == ErrorCode::AlreadyExists;
  if (may_pass && !ends && clock_->now() - *failing_since_ < patience_) {
    if (is_first) warnings_.push_back(concat(error.what(), "; the manager keeps trying"));
    return;
  }
  if (save && error.code() == ErrorCode::Conflict) settle(save->id);
  unseen_failure_ = detached(error);
  is_given_up_ = !ends;
  is_running_ = !ends;
}

std::optional<Error> DrainQueue::take_failure() {
  const std::scoped_lock lock(mutex_);
  if (unseen_failure_) {
    // The drain may still be pausing before it tells the ranks that it has given up. A caller that
    // now asks for a step would join that drain, and so it must try again instead.
    is_given_up_ = false;
    failing_since_.reset();
  }
  return std::exchange(unseen_failure_, std::nullopt);
}

std::optional<Error> DrainQueue::last_failure() const {
  const std::scoped_lock lock(mutex_);
  return detached(last_failure_);
}

void DrainQueue::warn(const std::vector<std::string>& warnings) {
  const std::scoped_lock lock(mutex_);
  warnings_.insert(warnings_.end(), warnings.begin(), warnings.end());
}

std::vector<std::string> DrainQueue::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace shardkeep
