#include "save/plan/sources.h"

#include <algorithm>

#include "base/error.h"

namespace shardkeep {
namespace {

bool has_type_of(const LocalArray& local, const Manifest& plan, int array) {
  return (!local.has_dtype || local.dtype == plan.arrays[array].dtype) &&
         local.shape == plan.layout_of(array).shape;
}

bool holds_a_piece(const Manifest& plan, int array, int rank) {
  return std::ranges::any_of(plan.layout_of(array).holders, [&](int holder_set) {
    return std::ranges::binary_search(plan.holder_sets[holder_set], rank);
  });
}

/// Returns the plan's node for a node of the state, or kNone. `parent` is the plan's node for that
/// node's parent. Where the plan has versions, the one that `rank` saved is taken.
int find_counterpart(const Manifest& plan, const TreeIndex& tree, const Node& node, int parent,
                     int rank) {
  int saved = 0;
  if (parent != kNone) {
    saved = has_versions(plan.nodes[parent].kind) ? plan.version_of(tree.children(parent), rank)
                                                  : tree.child(parent, node.key);
  }
  while (saved != kNone && plan.nodes[saved].kind == NodeKind::Differs) {
    saved = plan.version_of(tree.children(saved), rank);
  }
  return saved;
}

}  // namespace

Sources find_sources(const State& state, const Manifest& plan, int rank) {
  const TreeIndex tree(plan.nodes);
  Sources sources{.of_stored = std::vector(plan.arrays.size(), kNone),
                  .stored_as = std::vector(state.arrays.size(), kNone)};
  std::vector<int> counterparts;
  for (const Node& node : state.nodes) {
    const auto require = [&](bool holds) {
      if (holds) return;
      const std::string key = dotted_name(state.nodes, static_cast<int>(counterparts.size()) - 1);
      fail({.code = ErrorCode::Other, .key = key}, "the plan does not store ", in_quotes(key),
           " as it was declared; this is a bug in shardkeep");
    };
    const int saved = counterparts.emplace_back(find_counterpart(
        plan, tree, node, node.parent == kNone ? kNone : counterparts[node.parent], rank));
    require(saved != kNone && plan.nodes[saved].kind == node.kind);
    const int array = plan.nodes[saved].array;
    // A container has an array only if it is also stored whole, which one rank does.
    if (!is_leaf(node.kind) && (array == kNone || plan.holders_of({array, 0})[0] != rank)) continue;
    const LocalArray& local = state.arrays.at(node.array);
    require(has_type_of(local, plan, array));
    if (!local.holds_elements()) continue;
    sources.of_stored[array] = node.array;
    sources.stored_as[node.array] = array;

    // The rank may also lend shards to the other versions of this tensor.
    const int parent = plan.nodes[saved].parent;
    const bool is_version = parent != kNone && plan.nodes[parent].kind == NodeKind::Differs;
    if (node.kind != NodeKind::Tensor || !is_version) continue;
    for (const int version : tree.children(parent)) {
      const Node& other = plan.nodes[version];
      if (other.kind == NodeKind::Tensor && holds_a_piece(plan, other.array, rank)) {
        require(has_type_of(local, plan, other.array));
        sources.of_stored[other.array] = node.array;
      }
    }
  }
  return sources;
}

}  // namespace shardkeep
