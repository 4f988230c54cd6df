#include "base/error.h"

#include <algorithm>

#include "base/limits.h"

namespace shardkeep {

bool succeeds(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string short_list(const std::vector<std::string>& items) {
  const std::size_t shown = std::min(items.size(), limits::kItemsInMessage);
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    text += (i == 0 ? "" : ", ") + items[i];
  }
  return shown == items.size() ? text : concat(text, " and ", items.size() - shown, " more");
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> numbers;
  numbers.reserve(ranks.size());
  for (const int rank : ranks) numbers.push_back(std::to_string(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + short_list(numbers);
}

}  // namespace shardkeep
