// How a rank describes its state to rank 0: as a list of parts, of which most are the same on many
// ranks and travel once for them all (see DedupGather).
//
// The description is split by what tends to differ between ranks. The boxes go into the rank's
// LocalBoxes, and the fingerprints into SectionHashes, which leaves the tree itself alike on all
// ranks. That tree is cut into sections, so that a few keys of a rank's own make only their
// sections differ.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/fingerprint.h"
#include "communication/dedup_gather.h"
#include "save/plan/local_boxes.h"
#include "state/state.h"

namespace shardkeep {

/// A section of a state's tree. It is a tree by itself, as it repeats the containers that lead to
/// its nodes.
struct TreeSection {
  /// A tensor without its boxes. For a value, all fields are left empty.
  struct Entry {
    /// Empty if the rank does not know it. See LocalArray::has_dtype.
    std::string dtype = {};
    Dims shape = {};
    /// The position of the tensor's boxes in the rank's BoxPatterns.
    int box_list = 0;
    /// A number that is above zero, and equal, for tied tensors.
    int tie = 0;

    static auto fields(auto& self) {
      return std::tie(self.dtype, self.shape, self.box_list, self.tie);
    }
  };

  std::vector<Node> nodes;
  /// Node::array is a position in this list.
  std::vector<Entry> arrays;

  static auto fields(auto& self) { return std::tie(self.nodes, self.arrays); }
};

/// A fingerprint for each shard of one array. The list is empty unless the array is a value or has
/// been compared, and even then a shard lacks one if all its replicas proved equal.
using ShardFingerprints = std::vector<std::optional<Fingerprint>>;
/// The same for each array of a state.
using Fingerprints = std::vector<ShardFingerprints>;

/// The distinct fingerprints of one array on one rank, each after the position of its box in the
/// array's box list. A box is listed more than once if the rank's devices differ in it.
using BoxFingerprints = std::vector<std::pair<int, Fingerprint>>;

/// What one rank knows of the bytes of a section's arrays.
struct SectionHashes {
  /// The fingerprints of each array of the section.
  std::vector<BoxFingerprints> fingerprints;
  /// The arrays that have opaque shards (pickled tensor subclasses), in ascending order, each with
  /// the pickle's size for every box in its box list.
  std::vector<std::pair<int, Dims>> opaque_bytes;

  /// Returns those sizes, or null for an array without opaque shards.
  [[nodiscard]] const Dims* opaque_bytes_of(int array) const;
  static auto fields(auto& self) { return std::tie(self.fingerprints, self.opaque_bytes); }
};

/// Returns the encoded AxisShares and BoxPatterns, and then the TreeSection and SectionHashes of
/// each section. `fingerprints` must have an entry for each array.
DedupGather::Parts describe(const State& state, const Fingerprints& fingerprints, int world_size);

/// Returns, for each array of the state, whether it is a value and not a tensor.
std::vector<bool> find_values(const State& state);

}  // namespace shardkeep
