// Random shapes and layouts. RapidCheck runs from a fixed seed, and shrinks any failure.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "geometry/box.h"

namespace shardkeep::test {

/// Fails the current test unless `property` returns an empty string for every case.
/// Set RC_PARAMS="seed=N" to try others.
void check_property(int cases, const std::function<std::string()>& property);

// These may be called only within a property.

/// From `low` to `high`, both included.
int pick(int low, int high);
/// Up to four axes, which are seldom empty.
Dims pick_shape();
/// A box within `shape`, maybe an empty one.
Box pick_box(const Dims& shape);
/// A grid, or boxes that form none.
std::vector<Box> pick_tiling(const Dims& shape);

}  // namespace shardkeep::test
