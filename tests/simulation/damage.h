#pragma once

#include "world.h"

namespace shardkeep::simulation {

/// Cuts short every copy of the data or of the manifest of the step that the last judge resumed
/// from, if that was acknowledged. With the manifest, .metadata goes too, as in a careless copy.
void damage_latest_step(World& world, Damage damage);

}  // namespace shardkeep::simulation
