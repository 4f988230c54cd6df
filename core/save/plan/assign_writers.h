#pragma once

#include <cstdint>
#include <vector>

#include "base/limits.h"
#include "manifest/manifest.h"

namespace shardkeep {

struct BalanceOptions {
  int max_lanes = 1;
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;
};

/// Gives every piece a writer and a file: sets the rotations, the lanes and the list of files.
///
/// The largest piece goes first, each to the least loaded host and then rank that holds it. So
/// when all is replicated, hosts differ by no more than one piece, or in a large job by one
/// file of small tensors. `host_of` gives each rank the
/// number of a rank, the same for all on one host.
void assign_writers(Manifest& manifest, const std::vector<int>& host_of,
                    const BalanceOptions& options);

}  // namespace shardkeep
