// Converts the library's Tensors to the core's State.
#pragma once

#include "shardkeep/tensor.h"
#include "state/state.h"

namespace shardkeep {

/// A state that is one mapping, from each name to its tensor. Throws, naming the tensor, for every
/// mistake that can be found without the other ranks.
State state_of(const Tensors& tensors, bool for_load);

}  // namespace shardkeep
