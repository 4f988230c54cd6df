// Cuts a load's destinations into slices, and the slices into batches. It does no I/O.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "load/tensor_reader.h"

namespace shardkeep {

/// The destinations as slices, in stored order. An array on a device that exceeds `batch_bytes` is
/// cut into boxes, if its Stager can take those. Of tied destinations only the last is read, and
/// `warnings` gets one if another was to get a different stored array.
std::vector<StagedSlice> cut_into_slices(const Manifest& manifest, const Destinations& destinations,
                                         std::int64_t batch_bytes,
                                         std::vector<std::string>& warnings);

/// One rank's slices, as far as the choice of batches depends on them.
struct SliceList {
  struct Slice {
    /// Where it begins: the stored array, and the first row if it is a part of a shard.
    std::pair<int, std::int64_t> start;
    std::int64_t staged_bytes = 0;

    static auto fields(auto& self) { return std::tie(self.start, self.staged_bytes); }
  };

  std::int64_t batch_bytes = 0;
  std::vector<Slice> slices = {};

  static SliceList of(const std::vector<StagedSlice>& slices, const Destinations& destinations,
                      std::int64_t batch_bytes);
  static auto fields(auto& self) { return std::tie(self.batch_bytes, self.slices); }
};

/// For each list, the ends of its batches. All get the same number of batches, and cut at the same
/// places of the checkpoint, because a team shares only what its members want in the same batch.
std::vector<std::vector<std::size_t>> align_batches(const std::vector<SliceList>& lists);

}  // namespace shardkeep
