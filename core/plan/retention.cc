#include "plan/retention.h"

#include <algorithm>
#include <set>

namespace shardkeep {

std::vector<std::int64_t> rank_by_metric(std::vector<Step> steps, bool is_higher_better) {
  std::erase_if(steps,
                [](const Step& step) { return !step.metric || step.kind != Step::Kind::Managed; });
  std::ranges::sort(steps, std::greater{}, [&](const Step& step) {
    return std::pair(step.metric.value_or(0) * (is_higher_better ? 1 : -1), step.number);
  });
  std::vector<std::int64_t> numbers(steps.size());
  std::ranges::transform(steps, numbers.begin(), &Step::number);
  return numbers;
}

std::vector<std::int64_t> choose_expired(const std::vector<Step>& steps, std::int64_t committed,
                                         const Retention& retention) {
  std::vector<std::int64_t> expired;
  std::vector<Step> managed;
  for (const Step& step : steps) {
    if (step.kind == Step::Kind::Unfinished && step.number < committed)
      expired.push_back(step.number);
    if (step.kind == Step::Kind::Managed && (step.number <= committed || retention.by_time)) {
      managed.push_back(step);
    }
  }
  if (retention.last == 0) return expired;

  const std::vector<std::int64_t> ranking = rank_by_metric(managed, retention.is_higher_better);
  const std::set best(ranking.begin(),
                      ranking.begin() + std::min(std::ssize(ranking), retention.best));
  std::ranges::sort(managed, std::greater{}, [&](const Step& step) {
    return std::tuple(step.number == committed, retention.by_time ? step.time : "", step.number);
  });
  for (std::size_t i = retention.last; i < managed.size(); ++i) {
    const std::int64_t number = managed[i].number;
    if (best.contains(number) || (retention.every > 0 && number % retention.every == 0)) continue;
    expired.push_back(number);
  }
  return expired;
}

}  // namespace shardkeep
