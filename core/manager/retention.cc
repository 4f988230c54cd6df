#include "manager/retention.h"

#include <algorithm>
#include <set>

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
    if (step.kind == Step::Kind::Unfinished && step.has_own_leftovers && step.number < committed) {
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

}  // namespace shardkeep
