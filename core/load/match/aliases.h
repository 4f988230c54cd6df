// Finds the targets of a load that share memory, but are to get different stored tensors. Pure:
// it compares addresses, and reads none.
#pragma once

#include <vector>

#include "load/match/match.h"

namespace shardkeep {

/// The groups of such targets, as positions in `result`, each in the order of the target's tree.
/// Host tensors are in one group if their ranges of addresses overlap, and tensors on a device if
/// they are one and the same. Tensors that are tied just as they were saved make no group.
std::vector<std::vector<int>> find_aliases(const State& target,
                                           const std::vector<ResultNode>& result);

}  // namespace shardkeep
