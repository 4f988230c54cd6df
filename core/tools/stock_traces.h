// Recognizes what known faults of stock DCP leave behind in a checkpoint, for `shardkeep verify`.
//
// torch_xla's SPMDSavePlanner drops a shard if the first host that holds it has it on two devices.
// The traces are gaps in tensors, keys that only the planner's own data still names, and empty data
// files.
#pragma once

#include "tools/verify.h"

namespace shardkeep {

/// Adds the keys that were lost whole to `out`, and advice on the likely cause of its problems.
void diagnose_stock(Store& store, const Manifest& manifest, Verification& out);

/// Adds advice for a directory that has an empty data file of stock DCP's, but no index.
void diagnose_unindexed_stock(Store& store, Verification& out);

}  // namespace shardkeep
