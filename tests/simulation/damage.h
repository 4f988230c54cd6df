#pragma once

#include "world.h"

namespace shardkeep::simulation {

/// Cuts short every copy of the data or of the manifest of the step that the last judge resumed
/// from, if that was acknowledged. With the manifest, .metadata goes too, as in a careless copy.
void damage_latest_step(World& world, Damage damage);

/// Flips a bit in every data file of one step on this host: the newest in the local tier, or else
/// the oldest in the root.
void rot_step(World& world, int host, Tier tier);

}  // namespace shardkeep::simulation
