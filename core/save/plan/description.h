// A rank's state as it is told to rank 0: in parts, of which most are the same on many ranks and
// travel once for them all.
//
// The tree is cut into sections, so that a few keys or values of a rank's own do not make all the
// rest its own too. Each section has an TreeSection and SectionHashes. The rank's LocalBoxes serve
// all sections.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/fingerprint.h"
#include "communication/dedup_gather.h"
#include "state/state.h"

namespace shardkeep {

/// A tree of its own, which repeats the containers that lead to its nodes.
struct TreeSection {
  struct Entry {
    /// Empty for a value, as is its shape. See also LocalArray::has_dtype.
    std::string dtype;
    Dims shape;
    int cut = 0;  // into the LocalBoxes
    int tie = 0;  // above zero, and equal, for tied arrays

    static auto fields(auto& self) { return std::tie(self.dtype, self.shape, self.cut, self.tie); }
  };

  std::vector<Node> nodes;
  std::vector<Entry> arrays;

  static auto fields(auto& self) { return std::tie(self.nodes, self.arrays); }
};

/// For each array of a state, one for each shard. An array has none at all unless it is a value or
/// has been compared, and then a shard may still lack one if all its replicas proved equal.
using Fingerprints = std::vector<std::vector<std::optional<Fingerprint>>>;

/// The distinct fingerprints of one array on one rank, each with the position of its box in the
/// array's cut. A box is there more than once if the rank's devices hold it with other bytes.
using BoxFingerprints = std::vector<std::pair<int, Fingerprint>>;

struct SectionHashes {
  /// For each array of the section.
  std::vector<BoxFingerprints> fingerprints;
  /// For each array that has opaque shards, in ascending order: the size of each box of its cut.
  std::vector<std::pair<int, Dims>> opaque_bytes;

  /// Null for an array without opaque shards.
  [[nodiscard]] const Dims* opaque_bytes_of(int array) const;
  static auto fields(auto& self) { return std::tie(self.fingerprints, self.opaque_bytes); }
};

/// Each is the distinct boxes, none empty, that a rank holds of the tensors with that cut.
using LocalBoxes = std::vector<std::vector<Box>>;

/// The LocalBoxes, and then each section's TreeSection and SectionHashes, all encoded.
DedupGather::Parts describe(const State& state, const Fingerprints& fingerprints);

/// Whether each array of the state is a value.
std::vector<bool> find_values(const State& state);

}  // namespace shardkeep
