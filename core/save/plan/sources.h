// Which of a rank's arrays has the data for which array of a save's plan.
#pragma once

#include <vector>

#include "manifest/manifest.h"
#include "state/state.h"

namespace shardkeep {

/// The mapping in both directions, for one rank.
struct Sources {
  /// For each array of the plan, the state's array that has data for it, or kNone. Where replicas
  /// differ, one array of the state may lend shards to the versions of other ranks too.
  std::vector<int> of_stored;
  /// For each array of the state, the array of the plan that is this rank's own version, or kNone.
  std::vector<int> stored_as;
};

/// Walks the state and the plan together. Throws, as for a bug, unless the plan has every leaf of
/// `rank`'s state as it was declared.
Sources find_sources(const State& state, const Manifest& plan, int rank);

}  // namespace shardkeep
