#include "manager/retention.h"

#include <algorithm>
#include <limits>
#include <set>

#include "base/contains.h"

namespace shardkeep {

std::vector<const Step*> counted_steps(const History& history, StepStyle style) {
  std::vector<const Step*> counted;
  for (const Step& step : history.steps) {
    if (step.is_counted()) counted.push_back(&step);
  }
  std::ranges::sort(counted, std::greater{}, [&](const Step* step) {
    return std::pair(traits_of(style).steps_ascend ? 0 : step->time, step->number);
  });
  return counted;
}

std::vector<std::int64_t> choose_expired(const History& history, StepStyle style,
                                         std::int64_t committed, const Retention& retention) {
  std::vector<std::int64_t> expired;
  for (const Step& step : history.steps) {
    const bool is_leftover =
        step.kind == Step::Kind::Unfinished && step.has_own_leftovers && step.number < committed;
    const bool is_off_line =
        step.kind == Step::Kind::Damaged || (step.kind == Step::Kind::Managed && step.is_abandoned);
    if (is_leftover || (retention.keeps_only_live && is_off_line)) {
      expired.push_back(step.number);
    }
  }
  const Step* newest = history.find(committed);
  if (retention.last == 0 || newest == nullptr || !newest->is_counted()) return expired;

  std::set<std::int64_t> best;
  for (const std::int64_t number : history.best_first()) {
    if (std::ssize(best) < retention.best && history.find(number)->is_counted())
      best.insert(number);
  }
  std::int64_t newer = 1;  // `committed` is the first
  for (const Step* step : counted_steps(history, style)) {
    const std::int64_t number = step->number;
    if (number == committed || (traits_of(style).steps_ascend && number > committed)) continue;
    const bool is_kept = newer++ < retention.last || step->is_pinned || best.contains(number) ||
                         (retention.every > 0 && number % retention.every == 0);
    if (!is_kept) expired.push_back(number);
  }
  return expired;
}

ReuseSources choose_reuse_sources(const History& history, StepStyle style, Step added,
                                  const Retention& retention) {
  const std::int64_t number = added.number;
  added.kind = Step::Kind::Managed;
  added.time = std::numeric_limits<std::int64_t>::max();
  History afterwards = history;
  std::erase_if(afterwards.steps, [&](const Step& step) { return step.number == number; });
  afterwards.steps.insert(std::ranges::lower_bound(afterwards.steps, number, {}, &Step::number),
                          std::move(added));
  const std::vector<std::int64_t> expired = choose_expired(afterwards, style, number, retention);

  std::vector<const Step*> saved;  // the live line first, and of that the last saved
  for (const Step& step : history.steps) {
    if (step.kind == Step::Kind::Managed) saved.push_back(&step);
  }
  std::ranges::sort(saved, std::greater{},
                    [](const Step* step) { return std::pair(!step->is_abandoned, step->time); });
  ReuseSources sources;
  for (const Step* step : saved) {
    const bool is_newest_kept =
        sources.newest_kept.empty() && step->number != number && !contains(expired, step->number);
    if (is_newest_kept) sources.newest_kept = step->record.manifest_id;
    if (is_newest_kept || sources.save_ids.size() < limits::kReusedSteps) {
      sources.save_ids.push_back(step->record.manifest_id);
    }
  }
  return sources;
}

}  // namespace shardkeep
