#include "manager/tiers/tier_history.h"

#include <algorithm>
#include <map>

namespace shardkeep {
namespace {

/// One step for each number, with its tiers marked. Two with the same time are the same save.
std::vector<Step> join_tiers(const std::vector<Step>& in_root, const std::vector<Step>& local) {
  std::map<std::int64_t, Step> by_number;
  for (const Step& step : in_root) by_number.emplace(step.number, step);
  for (const Step& step : local) {
    const auto [found, is_new] = by_number.try_emplace(step.number, step);
    Step& joined = found->second;
    const bool is_listed_in_root = !is_new && joined.is_listed();
    if (is_listed_in_root && joined.time > step.time) continue;
    if (!is_listed_in_root || joined.time < step.time || joined.kind != Step::Kind::Managed) {
      joined = step;
      joined.is_in_root = false;
    }
    joined.is_local = true;
  }
  std::vector<Step> steps;
  steps.reserve(by_number.size());
  for (auto& [number, step] : by_number) steps.push_back(std::move(step));
  return steps;
}

}  // namespace

TieredHistory merge_tiers(std::vector<Step> steps, const std::vector<Note>& notes,
                          const BeyondLocal& beyond) {
  TieredHistory merged{.all = {}, .notes = notes, .local = {}};
  std::set<std::string> local_names;
  for (const Note& note : notes) local_names.insert(note.name());
  for (const Note& note : beyond.root_notes) {
    if (!note.is_about_work() && !local_names.contains(note.name())) merged.notes.push_back(note);
  }
  std::vector<Step> usable;
  std::ranges::copy_if(steps, std::back_inserter(usable), [&](const Step& step) {
    const auto deletes_it = [&](const Note& note) {
      return note.kind == Note::Kind::Deleted && note.is_about(step);
    };
    return step.kind == Step::Kind::Managed && !beyond.unusable.contains(step.record.id) &&
           std::ranges::none_of(beyond.root_notes, deletes_it);
  });
  merged.all = History::of(StepStyle::Native, join_tiers(beyond.root.steps, usable), merged.notes);

  merged.local = History::of(StepStyle::Native, std::move(steps), notes);
  for (Step& step : merged.local.steps) {
    const Step* in_run = merged.all.find(step.number);
    step.is_abandoned =
        step.is_listed() && (in_run == nullptr || !in_run->is_local || in_run->is_abandoned);
  }
  return merged;
}

History with_later_root(const History& all, const History& root) {
  std::vector<Step> local;
  std::ranges::copy_if(all.steps, std::back_inserter(local), &Step::is_local);
  // The root's save of a step stays hidden by a later one, even if that has just been deleted:
  // only the next scan can tell whether it is on the live line.
  std::vector<Step> in_root = root.steps;
  std::erase_if(in_root, [&](const Step& step) {
    const auto same = std::ranges::lower_bound(all.steps, step.number, {}, &Step::number);
    return same != all.steps.end() && same->number == step.number && !same->is_in_root &&
           same->time > step.time;
  });
  History later{.steps = join_tiers(in_root, local), .ranking = all.ranking};
  for (Step& step : later.steps) {
    // The root may not have heard of a rollback or of damage yet.
    const Step* known = all.find(step.number);
    if (known == nullptr || known->time != step.time) continue;
    step.is_abandoned = known->is_abandoned;
    if (known->kind == Step::Kind::Damaged) step.kind = known->kind;
  }
  return later;
}

}  // namespace shardkeep
