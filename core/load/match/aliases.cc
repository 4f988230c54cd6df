// Groups the targets of a load by the memory that they share: a sweep over intervals of addresses,
// whose overlaps are merged by union-find.
#include "load/match/aliases.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <unordered_map>

namespace shardkeep {
namespace {

/// Addresses [begin, end), and the position of the result's node that they belong to.
struct AddressRange {
  std::uintptr_t begin;
  std::uintptr_t end;
  int node;
};

/// The smallest range that has all elements of a shard, whose strides may be negative.
AddressRange range_of(const View& shard, int node) {
  const auto first = reinterpret_cast<std::uintptr_t>(shard.data);
  AddressRange range{.begin = first, .end = first + shard.dtype->size, .node = node};
  for (std::size_t axis = 0; axis < shard.strides.size(); ++axis) {
    const std::int64_t reach = shard.strides[axis] * (shard.box.sizes[axis] - 1);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

/// Union-find with path halving, over the numbers below `size`.
class DisjointSets {
 public:
  explicit DisjointSets(std::size_t size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }
  int find(int item) {
    while (parents_[item] != item) item = parents_[item] = parents_[parents_[item]];
    return item;
  }
  void unite(int one, int other) { parents_[find(one)] = find(other); }

 private:
  std::vector<int> parents_;
};

}  // namespace

std::vector<std::vector<int>> find_aliases(const State& target,
                                           const std::vector<ResultNode>& result) {
  const auto array_of = [&](int node) -> const LocalArray& {
    return target.arrays[target.nodes[result[node].target].array];
  };
  DisjointSets sets(result.size());
  std::vector<AddressRange> ranges;
  std::unordered_map<std::string, int> on_devices;
  for (int node = 0; node < std::ssize(result); ++node) {
    if (!result[node].in_place || result[node].node.kind != NodeKind::Tensor) continue;
    const LocalArray& array = array_of(node);
    for (const View& shard : array.shards) {
      if (array.staged_bytes == 0 && !shard.box.empty()) ranges.push_back(range_of(shard, node));
    }
    if (const std::string identity = array.staged_bytes > 0 ? array.identity() : "";
        !identity.empty()) {
      sets.unite(node, on_devices.emplace(identity, node).first->second);
    }
  }
  // Sweep from the lowest address up. Each range inherits the furthest end so far.
  std::ranges::sort(ranges, {}, &AddressRange::begin);
  for (std::size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].begin >= ranges[i - 1].end) continue;
    sets.unite(ranges[i].node, ranges[i - 1].node);
    ranges[i].end = std::max(ranges[i].end, ranges[i - 1].end);
  }

  std::map<int, std::vector<int>> by_root;
  for (int node = 0; node < std::ssize(result); ++node) {
    const int root = sets.find(node);
    if (root != node) by_root.try_emplace(root, 1, root).first->second.push_back(node);
  }
  std::vector<std::vector<int>> groups;
  for (auto& entry : by_root) {
    const auto is_like_root = [&](int node) {
      return result[node].node.array == result[entry.first].node.array &&
             array_of(node).identity() == array_of(entry.first).identity();
    };
    if (std::ranges::all_of(entry.second, is_like_root)) continue;  // tied on both sides
    std::ranges::sort(entry.second, {}, [&](int node) { return result[node].target; });
    groups.push_back(std::move(entry.second));
  }
  return groups;
}

}  // namespace shardkeep
