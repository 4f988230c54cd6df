#include "save/plan/holder_set_table.h"

#include <algorithm>

namespace shardkeep {

int HolderSetTable::number_of(Ranks ranks) {
  if (ranks.size() == 1) return number_of_lone(ranks.front());
  const auto [entry, is_new] = numbers_.try_emplace(std::move(ranks), sets_->size());
  if (is_new) sets_->push_back(entry->first);
  return entry->second;
}

int HolderSetTable::number_of_lone(int rank) {
  if (lone_[rank] == kNone) {
    lone_[rank] = static_cast<int>(sets_->size());
    sets_->push_back({rank});
  }
  return lone_[rank];
}

int HolderSetTable::union_of(std::vector<int> numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::ranges::unique(numbers).begin(), numbers.end());
  const auto [entry, is_new] = unions_.try_emplace(std::move(numbers), kNone);
  if (!is_new) return entry->second;
  std::vector<bool> is_member(lone_.size());
  for (const int number : entry->first) {
    for (const int rank : (*sets_)[number]) is_member[rank] = true;
  }
  Ranks all;
  for (int rank = 0; rank < std::ssize(is_member); ++rank) {
    if (is_member[rank]) all.push_back(rank);
  }
  return entry->second = number_of(std::move(all));
}

}  // namespace shardkeep
