// Adds up the names and the holes in lists as a tree grows.
#include "manifest/tree_budget.h"

#include <algorithm>

namespace shardkeep {

void require_few_entries(std::int64_t count) {
  require_within(count, limits::kEntries, "entries (tensors, values and containers)");
}

void TreeBudget::add(const Node& node) {
  require_few_entries(std::ssize(nodes_) + 1);
  NodeSize size;
  if (node.kind == NodeKind::List || node.kind == NodeKind::Tuple) size.length = 0;
  if (node.parent != kNone) {
    NodeSize& parent = nodes_[node.parent];
    size.name_bytes = parent.name_bytes + std::ssize(node.key.text) + 1;
    if (parent.length != kNone && node.key.is_index()) {
      const auto length = std::max<std::int64_t>(parent.length, std::stoll(node.key.text) + 1);
      holes_.spend(length - parent.length - 1);
      parent.length = length;
    }
  }
  names_.spend(size.name_bytes + std::ssize(node.key.pickle) + std::ssize(node.type));
  nodes_.push_back(size);
}

}  // namespace shardkeep
