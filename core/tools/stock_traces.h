// What known faults of stock DCP leave behind in a checkpoint.
//
// torch_xla's SPMDSavePlanner drops every shard that the first host to hold it holds on two
// devices. That leaves gaps, keys that only the planner's own data still names, and empty data
// files.
#pragma once

#include "tools/verify.h"

namespace shardkeep {

/// Adds to the problems that are found already, and tells their likely cause.
void diagnose_stock(Store& store, const Manifest& manifest, Verification& out);

/// For a directory that may have data files of stock DCP, but no index.
void diagnose_unindexed_stock(Store& store, Verification& out);

}  // namespace shardkeep
