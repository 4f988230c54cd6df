// What a load needs to look into a saved optimizer, before it matches the state.
#pragma once

#include "conversions.h"
#include "load/checkpoint.h"

namespace shardkeep::bindings {

/// Adds methods and nested classes to the bound Checkpoint. None of the methods is collective.
void bind_optimizers(nb::class_<Checkpoint>& checkpoint);

}  // namespace shardkeep::bindings
