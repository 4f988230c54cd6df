// Random shapes and layouts. RapidCheck runs from a fixed seed, and shrinks any failure.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "geometry/box.h"

namespace shardkeep::test {

/// Divides the cases of a property that runs whole jobs, which a sanitizer slows many times over.
#ifdef __SANITIZE_THREAD__
inline constexpr int kThinning = 15;
#elif defined(__SANITIZE_ADDRESS__)
inline constexpr int kThinning = 4;
#else
inline constexpr int kThinning = 1;
#endif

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
