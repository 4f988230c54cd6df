// Finds out whether stored arrays have the same contents, by reading them.
#pragma once

#include <utility>
#include <vector>

#include "load/checkpoint.h"

namespace shardkeep {

/// Collective, with the same pairs on all ranks, which share the reading. Tells for each pair of
/// arrays whether the two have the same shape, dtype and bytes.
std::vector<bool> compare_arrays(Session& session, Checkpoint& checkpoint,
                                 const std::vector<std::pair<int, int>>& pairs,
                                 std::int64_t memory);

}  // namespace shardkeep
