// Load balancing: which holder writes each piece, and to which of its files.
#pragma once

#include <cstdint>
#include <vector>

#include "base/limits.h"
#include "manifest/manifest.h"

namespace shardkeep {

struct BalanceOptions {
  int max_lanes = 1;
  /// Ranks get one more lane for each so many bytes that the busiest of them writes.
  std::int64_t bytes_per_lane = limits::kBytesPerExtraFile;
};

/// Gives every piece a writer and a file, by setting the manifest's rotations, lanes and list of
/// files (see Manifest::stream_of()). `host_of` has for each rank the number of some rank, the same
/// for all on one host.
///
/// The method is greedy, largest first (LPT scheduling): after the pieces with only one holder,
/// each goes to the least loaded host that holds it, and there to the least loaded rank. So when
/// all is replicated, hosts differ by no more than one piece, or in a large job by one file of
/// small tensors.
///
/// Stable arrays are balanced by themselves, so that their files stay the same whatever becomes of
/// the others.
void assign_writers(Manifest& manifest, const std::vector<int>& host_of,
                    const BalanceOptions& options);

}  // namespace shardkeep
