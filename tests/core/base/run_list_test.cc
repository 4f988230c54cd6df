// Run lists, against plain vectors of the same numbers.
#include "base/run_list.h"

#include <gtest/gtest.h>

#include "support/properties.h"

namespace shardkeep::test {
namespace {

using Numbers = std::vector<std::int64_t>;

/// Appends a few random runs to both forms of a list.
void append_random_runs(RunList& list, Numbers& numbers) {
  for (int runs = pick(1, 5); runs > 0; --runs) {
    const std::int64_t first = (numbers.empty() ? 0 : numbers.back()) + pick(-1, 3);
    const std::int64_t step = pick(-1, 3);
    const int count = pick(1, 6);
    list.append_run(first, step, count);
    for (int i = 0; i < count; ++i) numbers.push_back(first + (step * i));
  }
}

TEST(RunList, ActsAsTheVectorOfItsNumbers) {
  int ascending = 0;
  check_property(1000, [&]() -> std::string {
    RunList list;
    Numbers numbers;
    append_random_runs(list, numbers);
    if (list.expand() != numbers) return "other numbers";
    if (list != RunList::of(numbers)) return "equal lists have other runs";
    const int start = pick(0, list.size() - 1);
    RunList::Cursor cursor(list, start);
    for (int i = start; i < list.size(); ++i) {
      if (list[i] != numbers[i] || cursor.next() != numbers[i]) return "a wrong look-up";
    }
    if (list.prefix(start) != RunList::of(Numbers(numbers.begin(), numbers.begin() + start))) {
      return "a wrong prefix";
    }
    const auto has_neighbours = [&](auto relation) {
      return std::ranges::adjacent_find(numbers, relation) != numbers.end();
    };
    if (list.is_constant() == has_neighbours(std::not_equal_to{})) return "constant or not";
    if (list.is_ascending() == has_neighbours(std::greater_equal{})) return "ascending or not";
    if (!list.is_ascending()) return "";
    ++ascending;
    const int bound = pick(-2, 40);
    const auto below = std::ranges::lower_bound(numbers, bound) - numbers.begin();
    return list.count_below(bound) == below ? "" : "a wrong count";
  });
  EXPECT_GT(ascending, 50);
}

}  // namespace
}  // namespace shardkeep::test
