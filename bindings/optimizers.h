// What a load needs to look into a saved optimizer, before it matches the state.
#pragma once

#include "conversions.h"
#include "load/checkpoint.h"

namespace shardkeep::bindings {

void bind_optimizers(nb::class_<Checkpoint>& checkpoint);

}  // namespace shardkeep::bindings
