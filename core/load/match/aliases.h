// Finds the targets of a load that share memory, but are to get different stored tensors.
#pragma once

#include <vector>

#include "load/match/match.h"

namespace shardkeep {

/// Groups of positions in `result`, each in the order of the target's tree. Host tensors are in one
/// group if their ranges of addresses overlap, and tensors on a device if they are one and the
/// same.
std::vector<std::vector<int>> find_aliases(const State& target,
                                           const std::vector<ResultNode>& result);

}  // namespace shardkeep
