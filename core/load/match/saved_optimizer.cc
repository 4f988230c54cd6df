// Takes apart what the ranks saved as one optimizer: their lists of groups, and their shards.
#include "load/match/saved_optimizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "formats/format_table.h"

namespace shardkeep {
namespace {

/// One rank for each distinct form in which ranks saved the subtree at `top`, `first` before the
/// others. Two ranks saved the same form if they are in the same holder sets throughout it.
Ranks choose_stage_ranks(const Manifest& manifest, const TreeIndex& tree, int top, int first) {
  std::set<int> holder_sets;
  const std::function<void(int)> collect = [&](int node) {
    holder_sets.insert(manifest.nodes[node].holders);
    for (const int child : tree.children(node)) collect(child);
  };
  collect(top);
  if (holder_sets.size() == 1) return {manifest.holder_sets[*holder_sets.begin()].front()};
  std::map<int, std::vector<int>> memberships;  // by rank
  for (const int holder_set : holder_sets) {
    for (const int rank : manifest.holder_sets[holder_set]) memberships[rank].push_back(holder_set);
  }
  Ranks chosen;
  std::set<std::vector<int>> seen;
  if (memberships.contains(first)) seen.insert(memberships[chosen.emplace_back(first)]);
  for (const auto& [rank, membership] : memberships) {
    if (seen.insert(membership).second) chosen.push_back(rank);
  }
  return chosen;
}

}  // namespace

std::vector<ResultNode> list_stages(const Manifest& manifest, const TreeIndex& tree,
                                    const std::vector<int>& nodes, int rank) {
  std::vector<ResultNode> result;
  const auto add = [&](int parent, const Key& key, NodeKind kind) {
    Node& node = result.emplace_back().node;
    node.parent = parent;
    node.key = key;
    node.kind = kind;
    return static_cast<int>(result.size()) - 1;
  };
  // Adds the subtree at `node` as the rank `holder` saved it.
  const std::function<void(int, const Key&, int, int)> add_subtree = [&](int parent, const Key& key,
                                                                         int node, int holder) {
    while (node != kNone && has_versions(manifest.nodes[node].kind)) {
      node = manifest.version_of(tree.children(node), holder);
    }
    if (node == kNone || !manifest.is_held_by(node, holder)) return;
    const Node& saved = manifest.nodes[node];
    const int added = add(parent, key, saved.kind);
    result[added].node.type = saved.type;
    if (is_leaf(saved.kind)) result[added].node.array = saved.array;
    for (const int child : tree.children(node)) {
      const Node& item = manifest.nodes[child];
      const bool lists_parameters =
          item.key.is_index() || item.key.text == "params" || item.key.text == "param_names";
      if (lists_parameters || !item.is_left_out) add_subtree(added, item.key, child, holder);
    }
  };
  const int root = add(kNone, {}, NodeKind::List);
  for (std::int64_t i = 0; i < std::ssize(nodes); ++i) {
    const int stages = add(root, Key::of(i), NodeKind::List);
    std::int64_t stage = 0;
    for (const int holder : choose_stage_ranks(manifest, tree, nodes[i], rank)) {
      add_subtree(stages, Key::of(stage++), nodes[i], holder);
    }
  }
  return result;
}

std::vector<int> sharded_axes(const Manifest& manifest, int array) {
  const Layout& layout = manifest.layout_of(array);
  // A tensor may also be in pieces because it is large, and then the same ranks hold them all.
  const bool is_merely_large =
      traits_of(manifest.format).records_holders && layout.holders.is_constant();
  if (layout.pieces.empty() || is_merely_large) return {};
  const Box first = layout.pieces[0];
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(layout.shape); ++axis) {
    if (first.sizes[axis] < layout.shape[axis]) axes.push_back(axis);
  }
  return axes;
}

}  // namespace shardkeep
