#include "base/run_list.h"

#include "base/bytes.h"

namespace shardkeep {

void RunList::append_run(std::int64_t first, std::int64_t step, int count) {
  // The run before may take the first number. After three, the last run is sure to have this step.
  const int singly = std::min(count, 3);
  for (int i = 0; i < singly; ++i) push_back(first + (step * i));
  if (count > singly) runs_.back().count += count - singly;
}

std::vector<std::int64_t> RunList::expand() const {
  std::vector<std::int64_t> numbers;
  numbers.reserve(size());
  for_each([&](std::int64_t number) { numbers.push_back(number); });
  return numbers;
}

RunList RunList::prefix(int count) const {
  RunList list;
  for (auto run = runs_.begin(); list.size() < count; ++run) {
    list.append_run(run->first, run->step, std::min(run->count, count - run->position));
  }
  return list;
}

bool RunList::is_ascending() const {
  const auto falls = [](const Run& run) { return run.count > 1 && run.step <= 0; };
  const auto falls_between = [](const Run& a, const Run& b) { return a.last() >= b.first; };
  return std::ranges::none_of(runs_, falls) &&
         std::ranges::adjacent_find(runs_, falls_between) == runs_.end();
}

int RunList::count_below(std::int64_t bound) const {
  const auto run = std::ranges::lower_bound(runs_, bound, {}, &Run::last);
  if (run == runs_.end()) return size();
  if (run->first >= bound) return run->position;
  return run->position + static_cast<int>(ceil_div(bound - run->first, run->step));
}

}  // namespace shardkeep
