#pragma once

#include "state/state.h"
#include "shardkeep/tensor.h"

namespace shardkeep {

/// One mapping, of tensors that are checked as far as that can be done without the other ranks.
State state_of(const Tensors& tensors, bool for_load);

}  // namespace shardkeep
