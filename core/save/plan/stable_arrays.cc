#include "save/plan/stable_arrays.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/wire.h"

namespace shardkeep {
namespace {

std::int64_t bytes_of_array(const Manifest& manifest, int array) {
  return Box::whole(manifest.layout_of(array).shape).elements() *
         manifest.arrays[array].dtype->size;
}

std::int64_t total_bytes(const std::vector<TrackedArray>& tracked) {
  std::int64_t bytes = 0;
  for (const TrackedArray& one : tracked) bytes += one.bytes;
  return bytes;
}

/// For each tensor of two or more dimensions, its node and the part of the state that it is in,
/// such as the model or the optimizer. The parts are the children of the lowest node that has all
/// those tensors below it. Its own tensors are one part if it has subtrees too, as where a model's
/// keys lie beside an optimizer.
std::vector<std::pair<int, int>> find_parts_of_matrices(const Manifest& manifest) {
  const std::vector<Node>& nodes = manifest.nodes;
  std::vector<int> matrices;
  std::vector<int> below(nodes.size());
  for (auto node = static_cast<int>(nodes.size()) - 1; node > 0; --node) {
    if (nodes[node].kind == NodeKind::Tensor &&
        manifest.layout_of(nodes[node].array).shape.size() > 1) {
      matrices.push_back(node);
      ++below[node];
    }
    below[nodes[node].parent] += below[node];
  }
  std::vector<std::pair<int, int>> parts;
  for (const int node : matrices) {
    int part = node;
    while (below[nodes[part].parent] < below.front()) part = nodes[part].parent;
    parts.emplace_back(node, part);
  }
  const auto is_own_part = [](const auto& one) { return one.first == one.second; };
  if (std::ranges::all_of(parts, is_own_part)) return parts;
  for (auto& one : parts) {
    if (is_own_part(one)) one.second = nodes[one.first].parent;
  }
  return parts;
}

/// The arrays that look frozen before any save has been compared with another. A trained matrix has
/// optimizer moments of its shape in another part of the state. So if some matrices have such
/// company and most bytes lack it, as in a LoRA run, those are likely to be frozen.
std::set<int> predict_frozen(const Manifest& manifest, const std::vector<TrackedArray>& tracked) {
  const auto matrices = find_parts_of_matrices(manifest);
  std::map<Dims, std::set<int>> parts_with;
  for (const auto& [node, part] : matrices) {
    parts_with[manifest.layout_of(manifest.nodes[node].array).shape].insert(part);
  }
  const auto is_in_several = [](const auto& shape) { return shape.second.size() > 1; };
  if (std::ranges::none_of(parts_with, is_in_several)) return {};

  std::set<int> frozen;
  std::int64_t bytes = 0;
  for (const TrackedArray& one : tracked) {
    const auto shape = parts_with.find(manifest.layout_of(one.array).shape);
    if (shape == parts_with.end() || is_in_several(*shape)) continue;
    frozen.insert(one.array);
    bytes += one.bytes;
  }
  return 2 * bytes > total_bytes(tracked) ? frozen : std::set<int>{};
}

/// Renumbers the arrays so that those in `first` come before the others, each in their old order.
void move_to_front(MergeResult& merged, const std::set<int>& first) {
  Manifest& manifest = merged.manifest;
  std::vector<int> order(manifest.arrays.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int array) { return std::pair(!first.contains(array), array); });
  std::vector<int> new_number(order.size());
  std::vector<Array> arrays;
  arrays.reserve(order.size());
  for (const int old : order) {
    new_number[old] = static_cast<int>(arrays.size());
    arrays.push_back(std::move(manifest.arrays[old]));
  }
  manifest.arrays = std::move(arrays);
  for (Node& node : manifest.nodes) {
    if (node.array != kNone) node.array = new_number[node.array];
  }
  for (LocalReplica& replica : merged.local_replicas) replica.array = new_number[replica.array];
}

}  // namespace

std::string Stability::cache_key() const {
  const std::vector<std::pair<std::string, bool>> listed(observed.begin(), observed.end());
  return wire::encode(std::pair(least_bytes, listed));
}

std::vector<TrackedArray> list_tracked_arrays(const Manifest& manifest, std::int64_t least_bytes) {
  std::vector<TrackedArray> tracked;
  std::vector<bool> is_listed(manifest.arrays.size());  // tied tensors are several nodes
  for (int node = 0; node < std::ssize(manifest.nodes); ++node) {
    const int array = manifest.nodes[node].array;
    if (manifest.nodes[node].kind != NodeKind::Tensor || is_listed[array]) continue;
    is_listed[array] = true;
    const std::int64_t bytes = bytes_of_array(manifest, array);
    if (bytes < least_bytes) continue;
    tracked.push_back({.array = array, .name = dotted_name(manifest.nodes, node), .bytes = bytes});
  }
  return tracked;
}

bool is_worth_separating(std::int64_t stable_bytes, const std::vector<TrackedArray>& tracked) {
  return stable_bytes > 0 && stable_bytes >= total_bytes(tracked) / limits::kLeastStableShare;
}

void separate_stable_arrays(MergeResult& merged, const Stability& stability) {
  const auto tracked = list_tracked_arrays(merged.manifest, stability.least_bytes);
  const std::set<int> predicted = predict_frozen(merged.manifest, tracked);
  std::set<int> stable;
  std::int64_t bytes = 0;
  for (const TrackedArray& one : tracked) {
    const auto observed = stability.observed.find(one.name);
    if (observed == stability.observed.end() ? predicted.contains(one.array) : observed->second) {
      stable.insert(one.array);
      bytes += one.bytes;
    }
  }
  if (!is_worth_separating(bytes, tracked)) return;
  move_to_front(merged, stable);
  merged.manifest.stable_arrays = static_cast<int>(stable.size());
}

}  // namespace shardkeep
