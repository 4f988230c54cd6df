#include "save/plan/sources.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"

namespace shardkeep {
namespace {

bool has_type_of(const LocalArray& local, const Manifest& plan, int array) {
  return (!local.has_dtype || local.dtype == plan.arrays[array].dtype) &&
         local.shape == plan.layout_of(array).shape;
}

bool holds_a_piece(const Manifest& plan, int array, int rank) {
  return std::ranges::any_of(plan.layout_of(array).holders.expand(), [&](std::int64_t holder_set) {
    return std::ranges::binary_search(plan.holder_sets[holder_set], rank);
  });
}

/// The plan's tree without the PerRank state of other ranks, which is most of it in a large job.
class RankTree {
 public:
  RankTree(const Manifest& plan, int rank) : plan_(&plan), rank_(rank) {
    std::vector<bool> is_included(plan.nodes.size());
    is_included.front() = true;
    for (int node = 1; node < std::ssize(plan.nodes); ++node) {
      const int parent = plan.nodes[node].parent;
      if (!is_included[parent]) continue;
      const NodeKind kind = plan.nodes[parent].kind;
      if (kind == NodeKind::PerRank && !plan.is_held_by(node, rank)) continue;
      is_included[node] = true;
      if (has_versions(kind)) {
        versions_[parent].push_back(node);
      } else {
        by_key_.emplace(child_identity(parent, plan.nodes[node].key), node);
      }
    }
  }

  /// Returns the children of a node that has versions.
  const std::vector<int>& versions_of(int node) { return versions_[node]; }

  /// Returns the plan's node for a node of the state, or kNone. `parent` is the plan's node for
  /// that node's parent. Where the plan has versions, the one that this rank saved is taken.
  int find_counterpart(const Node& node, int parent) {
    int saved = 0;
    if (parent != kNone && has_versions(plan_->nodes[parent].kind)) {
      saved = plan_->version_of(versions_of(parent), rank_);
    } else if (parent != kNone) {
      const auto found = by_key_.find(child_identity(parent, node.key));
      saved = found == by_key_.end() ? kNone : found->second;
    }
    while (saved != kNone && plan_->nodes[saved].kind == NodeKind::Differs) {
      saved = plan_->version_of(versions_of(saved), rank_);
    }
    return saved;
  }

 private:
  const Manifest* plan_;
  int rank_;
  std::unordered_map<int, std::vector<int>> versions_;
  std::unordered_map<std::string, int> by_key_;
};

}  // namespace

Sources find_sources(const State& state, const Manifest& plan, int rank) {
  RankTree tree(plan, rank);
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
    const int saved = counterparts.emplace_back(
        tree.find_counterpart(node, node.parent == kNone ? kNone : counterparts[node.parent]));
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
    for (const int version : tree.versions_of(parent)) {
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
