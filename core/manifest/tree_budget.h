// The limits on a tree. Past any of them, the functions here throw ErrorCode::Unsupported.
#pragma once

#include <cstdint>
#include <vector>

#include "base/budget.h"
#include "base/limits.h"
#include "manifest/tree.h"

namespace shardkeep {

/// Throws if a tree may not have so many nodes.
void require_few_entries(std::int64_t count);

/// Keeps a growing tree within the limits. A short file can describe many entries, a long key that
/// is part of all their names, or lists that are nearly all holes.
class TreeBudget {
 public:
  /// Counts the tree's next node.
  void add(const Node& node);

 private:
  struct NodeSize {
    std::int64_t name_bytes = 0;  // of the dotted name
    std::int64_t length = kNone;  // of a list or a tuple
  };

  std::vector<NodeSize> nodes_;
  Budget names_{limits::kNameBytes, "bytes in the names of all entries"};
  Budget holes_{limits::kListHoles, "missing items in lists"};
};

}  // namespace shardkeep
