#include "directory/leaders.h"

#include <algorithm>
#include <unordered_map>

namespace shardkeep {

std::vector<int> elect_leaders(const std::vector<std::string>& identities) {
  std::unordered_map<std::string, int> first_with;
  std::vector<int> leaders;
  for (const std::string& identity : identities) {
    const auto rank = static_cast<int>(leaders.size());
    leaders.push_back(identity.empty() ? rank : first_with.emplace(identity, rank).first->second);
  }
  return leaders;
}

Leadership Leadership::elect(Session& session, Store& store) {
  std::vector<int> leaders;
  Leadership result = session.gather_scatter(store.identity(), [&](const auto& identities) {
    leaders = elect_leaders(identities);
    const bool is_united = std::ranges::max(leaders) == 0;
    std::vector<Leadership> by_rank(leaders.size(), {.is_united = is_united});
    for (const int leader : leaders) by_rank[leader].is_leader = true;
    return by_rank;
  });
  result.leaders = std::move(leaders);
  return result;
}

}  // namespace shardkeep
