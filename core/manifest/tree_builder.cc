// Adds nodes to a tree, one by one or with the containers above them.
#include "manifest/tree_builder.h"

namespace shardkeep {

int TreeBuilder::add(Node node) {
  const auto number = static_cast<int>(nodes_.size());
  if (node.parent != kNone && is_container(nodes_[node.parent].kind)) {
    if (!by_place_.emplace(child_identity(node.parent, node.key), number).second) return kNone;
    if (Node& parent = nodes_[node.parent];
        parent.kind != NodeKind::Mapping && !node.key.is_index()) {
      parent.kind = NodeKind::Mapping;
      parent.type.clear();
    }
  }
  budget_.add(node);
  nodes_.push_back(std::move(node));
  return number;
}

int TreeBuilder::add_path(std::vector<Node> path) {
  int at = 0;
  for (Node& node : path) {
    if (!is_container(nodes_[at].kind)) return kNone;
    node.parent = at;
    const auto known = by_place_.find(child_identity(at, node.key));
    const bool is_there = known != by_place_.end() && is_container(node.kind);
    at = is_there ? known->second : add(std::move(node));
  }
  return at;
}

}  // namespace shardkeep
