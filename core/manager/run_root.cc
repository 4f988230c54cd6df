#include "manager/run_root.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/contains.h"
#include "base/fingerprint.h"
#include "directory/leaders.h"
#include "directory/store_scope.h"
#include "manager/step_directory.h"
#include "manifest/file_names.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;
using StepNumbers = std::vector<std::int64_t>;

/// One view of the root from those of all hosts. Each step is of the highest kind that any saw.
RootView join_views(const std::vector<RootView>& by_rank) {
  const auto has_steps = [](const RootView& view) {
    return !view.steps.empty() || !view.notes.empty();
  };
  if (std::none_of(by_rank.begin() + 1, by_rank.end(), has_steps)) return by_rank.front();
  std::map<std::int64_t, Step> steps;
  std::set<std::string> notes;
  for (const RootView& view : by_rank) {
    notes.insert(view.notes.begin(), view.notes.end());
    for (const Step& step : view.steps) {
      Step& so_far = steps.try_emplace(step.number, step).first->second;
      const std::string highest_id = std::max(step.record.highest_id, so_far.record.highest_id);
      const bool has_leftovers = step.record.has_leftovers || so_far.record.has_leftovers;
      Names data_ids = so_far.record.data_ids;
      for (const std::string& id : step.record.data_ids) {
        if (!contains(data_ids, id)) data_ids.push_back(id);
      }
      if (std::tie(step.kind, step.time) > std::tie(so_far.kind, so_far.time)) so_far = step;
      so_far.record.highest_id = highest_id;
      so_far.record.data_ids = std::move(data_ids);
      so_far.record.has_leftovers = has_leftovers;
    }
  }
  RootView joined{.steps = {}, .notes = {notes.begin(), notes.end()}};
  for (auto& [number, step] : steps) joined.steps.push_back(std::move(step));
  return joined;
}

std::string digest_of(const RootListing& listing) {
  return wire::encode(Fingerprint::of(bytes_of(wire::encode(listing))));
}

/// What rank 0 has decided to delete, and the notes that must be written first.
struct RemovalPlan {
  std::vector<Step> steps;
  Names notes;

  static auto fields(auto& self) { return std::tie(self.steps, self.notes); }
};

std::string deletion_note(const Step& step) {
  // The name is the same each time, so that a place which refuses deletes does not fill with them.
  return Note{.kind = Note::Kind::Deleting,
              .step = step.number,
              .id = std::max(step.record.highest_id, make_save_id("", {}, 0)),
              .save_id = step.record.id}
      .name();
}

/// Collective. Those of the steps that are pinned by the notes which any host has.
StepNumbers find_pinned(Session& session, const std::vector<Step>& steps, const Names& notes) {
  StepNumbers pinned;
  for (const Note& note : parse_notes(notes)) {
    const auto is_its = [&](const Step& step) { return step.is_listed() && note.is_about(step); };
    if (note.kind == Note::Kind::Pinned && std::ranges::any_of(steps, is_its)) {
      pinned.push_back(note.step);
    }
  }
  return session.reduce(pinned, [](StepNumbers some, const StepNumbers& more) {
    some.insert(some.end(), more.begin(), more.end());
    return some;
  });
}

bool is_unfinished(Store& root, StepStyle style, std::int64_t number) {
  Subdirectory directory(root, step_name(style, number));
  const std::optional<Step> step = inspect_step(directory, style, number);
  return step && step->kind == Step::Kind::Unfinished;
}

/// Makes durable what has been deleted of these steps. It must precede the removal of the notes
/// that account for their files, or a power cut could bring back files that no save may clear away.
void sync_deletions(Store& root, StepStyle style, const StepNumbers& steps) {
  for (const std::int64_t number : steps) root.sync(step_name(style, number));
  if (!steps.empty()) root.sync("");
}

/// Runs one stage of a deletion on each owner. A step for which it fails anywhere leaves `steps`.
void run_stage(Session& session, bool is_owner, std::vector<Step>& steps, std::string& failure,
               const std::function<void(const Step&)>& stage) {
  using Failures = std::vector<std::pair<std::int64_t, std::string>>;
  Failures own;
  for (const Step& step : is_owner ? steps : std::vector<Step>{}) {
    try {
      stage(step);
    } catch (const Error& error) {
      own.emplace_back(step.number, error.what());
      session.poll()();
    }
  }
  const Failures failures = session.gather(own, [](const auto& all) {
    std::map<std::int64_t, std::string> first;
    for (const Failures& some : all) first.insert(some.begin(), some.end());
    return Failures(first.begin(), first.end());
  });
  for (const auto& one : failures) {
    std::erase_if(steps, [&](const Step& step) { return step.number == one.first; });
    if (failure.empty()) failure = one.second;
  }
}

}  // namespace

/// Finds out whether this rank owns a directory. If it does, returns the listing of that.
std::optional<RootListing> RunRoot::claim_directory(Session& session, Store& root,
                                                    bool precedes_change) {
  std::optional<RootListing> listing;
  if (session.rank() == 0) listing = RootListing::of(root, style_);
  if (session.size() == 1) return listing;
  const auto [is_leader, digest] =
      session.gather_scatter(root.identity(), [&](const auto& identities) {
        const std::string own = digest_of(listing.value_or(RootListing{}));
        std::vector<std::pair<bool, std::string>> replies;
        for (const int leader : elect_leaders(identities)) {
          replies.emplace_back(leader == std::ssize(replies), own);
        }
        return replies;
      });
  if (session.rank() == 0 || !is_leader || follows_rank_0_) return listing;

  // Each host leads its own ranks, as it may have a directory of its own. It has rank 0's if it
  // lists the same names on storage that hosts share. Elsewhere, an index of the same name shows
  // that it has rank 0's or a copy of that, which is as good for reading.
  listing = RootListing::of(root, style_);
  if (listing->steps.empty() || digest_of(*listing) != digest) return listing;
  follows_rank_0_ = root.traits().is_remote || root.traits().is_on_network;
  return follows_rank_0_ || (!listing->index_ids.empty() && !precedes_change) ? std::nullopt
                                                                              : listing;
}

void RunRoot::scan(Session& session, Store& root, const ScanOptions& options) {
  const StoreScope scope(session, root);
  session.enter("finding the steps");
  std::optional<RootListing> listing;
  if (!options.is_owner) {
    listing = claim_directory(session, root, options.precedes_change);
  } else {
    follows_rank_0_ = !*options.is_owner;
    if (*options.is_owner) listing = RootListing::of(root, style_);
  }
  is_owner_ = listing.has_value();
  const RootView own =
      listing ? reader_.look(root, std::move(*listing), options.focus) : RootView{};
  History shared = session.gather(own, [&](const auto& views) {
    take_view(join_views(views));
    if (session.size() == 1) return History{};
    History brief = history_;  // the records would be most of what travels to every rank
    for (Step& step : brief.steps) step.record = {};
    return brief;
  });
  if (session.rank() != 0) history_ = std::move(shared);
}

/// On rank 0: makes the history from what all hosts see.
void RunRoot::take_view(RootView joined) {
  notes_ = parse_notes(joined.notes);
  if (drain_queue_ == nullptr) {
    history_ = History::of(style_, std::move(joined.steps), notes_);
    return;
  }
  TieredHistory tiered = merge_tiers(std::move(joined.steps), notes_, drain_queue_->beyond_local());
  history_ = std::move(tiered.all);
  local_history_ = std::move(tiered.local);
  drain_queue_->update(history_, notes_);
  notes_ = std::move(tiered.notes);
}

std::string RunRoot::highest_id() const {
  std::string highest;
  for (const History* history : {&history_, &local_history_}) {
    for (const Step& step : history->steps) {
      highest = std::max({highest, step.record.id, step.record.manifest_id});
    }
  }
  for (const Note& note : notes_) highest = std::max(highest, note.id);
  return highest;
}

std::string RunRoot::next_id(Clock& clock) const {
  return make_save_id(highest_id(), clock.unix_time(), clock.random());
}

bool RunRoot::change_notes(Session& session, Store& root,
                           const std::function<NoteChanges()>& choose) const {
  const StoreScope scope(session, root);
  session.enter("writing to the run's history");
  const NoteChanges changes = session.broadcast(choose);
  if (changes.added.empty() && changes.removed.empty()) return false;
  if (is_owner_) {
    root.make_directory("");  // a host that has just joined has none
    for (const std::string& name : changes.added) write_note(root, name);
    for (const std::string& name : changes.removed) root.remove(name);
    if (!changes.removed.empty()) root.sync("");
  }
  session.barrier();
  return true;
}

RunRoot::Removal RunRoot::remove(Session& session, Store& root,
                                 const std::function<StepNumbers()>& choose) {
  const StoreScope scope(session, root);
  session.enter("deleting old steps");
  RemovalPlan plan = session.broadcast([&] {
    const StepNumbers numbers = choose();
    RemovalPlan chosen;
    std::ranges::copy_if(stored().steps, std::back_inserter(chosen.steps),
                         [&](const Step& step) { return contains(numbers, step.number); });
    if (numbers.empty()) return chosen;
    for (const Note& note : stored().rollbacks_known_only_from(numbers, notes_)) {
      chosen.notes.push_back(note.name());
    }
    return chosen;
  });
  Removal removal;
  if (plan.steps.empty()) return removal;

  // A deleter announces itself and then looks for pins, and a pinner does the reverse. So at least
  // one of them sees the other.
  const bool has_root = is_owner_ && root.list("").has_value();
  std::map<std::int64_t, std::string> announced;
  run_stage(session, has_root, plan.steps, removal.failure, [&](const Step& step) {
    for (; !plan.notes.empty(); plan.notes.pop_back()) write_note(root, plan.notes.back());
    if (step.is_listed()) write_note(root, announced[step.number] = deletion_note(step));
  });
  const Names notes = has_root ? RootListing::of(root, style_).notes : Names{};
  const StepNumbers pinned = find_pinned(session, plan.steps, notes);
  std::erase_if(plan.steps, [&](const Step& step) { return contains(pinned, step.number); });

  run_stage(session, has_root, plan.steps, removal.failure, [&](const Step& step) {
    Subdirectory directory(root, step_name(style_, step.number));
    retract_step(directory, style_, step, reader_.forget(step.number));
  });
  for (const Step& step : plan.steps) removal.removed.push_back(step.number);
  forget_removed(removal.removed, /*gone=*/{});
  run_stage(session, has_root, plan.steps, removal.failure, [&](const Step& step) {
    Subdirectory directory(root, step_name(style_, step.number));
    remove_step_data(directory, style_, step);
  });
  forget_removed(removal.removed, plan.steps);
  if (!has_root) return removal;
  succeeds([&] {
    // Until the index has forgotten the steps, these notes keep readers from trusting it.
    if (!removal.removed.empty()) reader_.write_index(root, session.clock());
    sync_deletions(root, style_, removal.removed);
    for (const auto& [number, name] : announced) {
      // The note of a deletion that failed halfway lets a later save finish it.
      const bool is_half_deleted = !removal.failure.empty() && is_unfinished(root, style_, number);
      if (!is_half_deleted) root.remove(name);
    }
  });
  return removal;
}

/// Updates the history for steps that are no longer finished, and those of them that are `gone`.
void RunRoot::forget_removed(const StepNumbers& retracted, const std::vector<Step>& gone) {
  History& own = drain_queue_ == nullptr ? history_ : local_history_;
  for (Step& step : own.steps) {
    if (contains(retracted, step.number)) step.kind = Step::Kind::Unfinished;
  }
  std::erase_if(own.steps, [&](const Step& step) {
    return std::ranges::count(gone, step.number, &Step::number) > 0;
  });
  if (drain_queue_ == nullptr) return;
  for (Step& step : history_.steps) {
    if (!step.is_local || !contains(retracted, step.number)) continue;
    step.is_local = false;
    // The entry stays, so that it goes on hiding an earlier save of that number in the root.
    if (!step.is_in_root) step.kind = Step::Kind::Unfinished;
  }
}

std::string RunRoot::announce_save(Session& session, Store& root, std::int64_t step,
                                   const std::optional<DrainOrigin>& origin) const {
  const StoreScope scope(session, root);
  const auto write = [&](const std::string& id) {
    root.make_directory("");
    write_note(root, Note{.kind = Note::Kind::Saving, .step = step, .id = id}.name());
  };
  // Rank 0's note is there before any rank touches the step's directory.
  const std::string id = session.broadcast([&] {
    std::string highest = std::max(highest_id(), origin ? origin->id : "");
    const auto same = std::ranges::find(stored().steps, step, &Step::number);
    if (same != stored().steps.end()) highest = std::max(highest, same->record.highest_id);
    std::string made = make_save_id(highest, session.clock().unix_time(),
                                    origin ? origin->tag : session.clock().random());
    write(made);
    return made;
  });
  // Hosts that share their storage would only contend for the one name.
  const bool is_shared = root.traits().is_remote || root.traits().is_on_network;
  if (session.rank() != 0 && is_owner_ && !is_shared) write(id);
  return id;
}

void RunRoot::prepare_to_change(Store& root, std::int64_t step, Clock& clock) {
  reader_.forget(step);
  if (is_owner_ && reader_.needs_index_before_saving(step)) reader_.write_index(root, clock);
}

RunRoot::ObsoleteNotes RunRoot::obsolete_notes() const {
  std::string last_commit;
  for (const Step& step : stored().steps) {
    if (step.kind != Step::Kind::Managed) continue;
    last_commit = std::max({last_commit, step.record.id, step.record.manifest_id});
  }
  const auto still_applies = [&](const Note& note) {
    const std::vector<Step>& steps = (note.is_about_work() ? stored() : history_).steps;
    const auto step = std::ranges::lower_bound(steps, note.step, {}, &Step::number);
    const bool is_there = step != steps.end() && step->number == note.step;
    switch (note.kind) {
      // A host that was away may come back with steps that were abandoned or deleted.
      case Note::Kind::Rollback:
      case Note::Kind::Deleted: return true;
      // A save that is later than every commit may still be running, in another process.
      case Note::Kind::Saving: return note.id > last_commit || (is_there && step->is_untidy());
      case Note::Kind::Deleting: return is_there && step->kind == Step::Kind::Unfinished;
      default: return is_there && step->is_listed() && step->record.id <= note.save_id;
    }
  };
  ObsoleteNotes obsolete;
  for (const Note& note : notes_) {
    if (still_applies(note)) continue;
    obsolete.names.push_back(note.name());
    // The last commit has synced its own clean-up.
    const bool had_leftovers = note.kind == Note::Kind::Deleting ||
                               (note.kind == Note::Kind::Saving && note.id != last_commit);
    if (had_leftovers) obsolete.cleared_steps.push_back(note.step);
  }
  return obsolete;
}

void RunRoot::tidy(Session& session, Store& root) {
  const StoreScope scope(session, root);
  const ObsoleteNotes obsolete = session.broadcast([&] { return obsolete_notes(); });
  if (!is_owner_) return;
  succeeds([&] {
    reader_.write_index(root, session.clock());
    sync_deletions(root, style_, obsolete.cleared_steps);
    for (const std::string& name : obsolete.names) root.remove(name);
  });
}

}  // namespace shardkeep
