// Builds a tree from names that may collide, as those of a foreign checkpoint or of a renaming may.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "manifest/tree.h"
#include "manifest/tree_budget.h"

namespace shardkeep {

/// Grows a tree node by node. The first node is the root.
class TreeBuilder {
 public:
  /// Adds a node under its parent and key. Returns its number, or kNone if the parent has that key
  /// already. A list or tuple becomes a mapping if the key is no index. Throws
  /// ErrorCode::Unsupported if the tree is past a limit.
  int add(Node node);

  /// Adds the last node of `path` beneath the others, which are containers that lead from the root
  /// and are added where they are missing. Returns kNone if a leaf is in the way.
  int add_path(std::vector<Node> path);

  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  std::vector<Node> finish() { return std::move(nodes_); }

 private:
  std::vector<Node> nodes_;
  TreeBudget budget_;
  std::unordered_map<std::string, int> by_place_;
};

}  // namespace shardkeep
