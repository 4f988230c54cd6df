// Whether a node of the target is filled in place, replaced by what was saved, or refused. Pure.
#pragma once

#include "load/match/match.h"
#include "load/match/tree_pair.h"

namespace shardkeep {

/// Whether a new object, built from `saved`, takes the place of `target`. Neither node may have
/// versions. A value is always replaced, and for the rest the target's Fit decides.
bool is_replaced(const TreePair& trees, int target, int saved, const MatchOptions& options);

/// Adds to `mismatches` whatever keeps `target` from being filled from `saved`: another kind of
/// node, shape or dtype. Requires that it is not replaced, and that not both are containers.
/// Throws if the stored dtype is unknown.
void check_tensor(const TreePair& trees, int target, int saved, const MatchOptions& options,
                  Mismatches& mismatches);

}  // namespace shardkeep
