#include "manifest/tree_budget.h"

#include <algorithm>

namespace shardkeep {

void require_few_entries(std::int64_t count) {
  require_within(count, limits::kEntries, "entries (tensors, values and containers)");
}

void TreeBudget::add(const Node& node) {
  require_few_entries(std::ssize(nodes_) + 1);
  Seen seen{0, node.kind == NodeKind::List || node.kind == NodeKind::Tuple ? 0 : kNone};
  if (node.parent != kNone) {
    Seen& parent = nodes_[node.parent];
    seen.name_bytes = parent.name_bytes + std::ssize(node.key.text) + 1;
    if (parent.length != kNone && node.key.is_index()) {
      const auto length = std::max<std::int64_t>(parent.length, std::stoll(node.key.text) + 1);
      holes_.spend(length - parent.length - 1);
      parent.length = length;
    }
  }
  names_.spend(seen.name_bytes + std::ssize(node.key.pickle) + std::ssize(node.type));
  nodes_.push_back(seen);
}

}  // namespace shardkeep
