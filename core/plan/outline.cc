#include "plan/outline.h"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace shardkeep {
namespace {

std::vector<Box> distinct_boxes(const LocalArray& array) {
  std::vector<Box> boxes;
  for (const View& shard : array.shards) {
    if (!shard.box.empty()) boxes.push_back(shard.box);
  }
  std::ranges::sort(boxes);
  boxes.erase(std::ranges::unique(boxes).begin(), boxes.end());
  return boxes;
}

}  // namespace

std::vector<bool> find_values(const State& state) {
  std::vector<bool> is_value(state.arrays.size());
  for (const Node& node : state.nodes) {
    if (node.array != kNone) is_value[node.array] = node.kind != NodeKind::Tensor;
  }
  return is_value;
}

std::pair<Outline, Holdings> describe(const State& state) {
  Outline outline{state.nodes, std::vector<Outline::Entry>(state.arrays.size())};
  Holdings holdings;
  holdings.fingerprints.resize(state.arrays.size());
  std::map<std::pair<Dims, std::vector<Box>>, int> cuts;
  std::unordered_map<std::string, int> ties;
  for (const Node& node : state.nodes) {
    if (node.kind != NodeKind::Tensor) continue;
    const LocalArray& array = state.arrays[node.array];
    const auto [cut, is_new] = cuts.try_emplace({array.shape, distinct_boxes(array)}, cuts.size());
    if (is_new) holdings.cuts.push_back(cut->first.second);
    if (std::ranges::any_of(array.shards, &View::opaque_bytes)) {
      auto& sizes = holdings.opaque_bytes.emplace_back(node.array, Dims{}).second;
      for (const Box& box : cut->first.second) {
        sizes.push_back(std::ranges::find(array.shards, box, &View::box)->opaque_bytes);
      }
    }
    const std::string identity = array.identity();
    const int tie = identity.empty()
                        ? node.array
                        : ties.try_emplace(node.type + identity, node.array).first->second;
    outline.arrays[node.array] = {std::string(array.dtype->name), array.shape, cut->second, tie};
  }
  std::ranges::sort(holdings.opaque_bytes);
  return {std::move(outline), std::move(holdings)};
}

}  // namespace shardkeep
