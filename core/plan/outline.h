// A rank's state as it is told to rank 0: in parts, of which most are the same on many ranks and
// travel once for them all.
//
// The tree is cut into sections, so that a few keys or values of a rank's own do not make all the
// rest its own too. Each section has an Outline and Contents. The rank's Cuts serve all sections.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/pool.h"
#include "plan/state.h"

namespace shardkeep {

/// A tree of its own, which repeats the containers that lead to its nodes.
struct Outline {
  struct Entry {
    std::string dtype;  // empty for a value, as is its shape
    Dims shape;
    int cut = 0;  // into the Cuts
    int tie = 0;  // above zero, and equal, for tied arrays

    static auto fields(auto& self) { return std::tie(self.dtype, self.shape, self.cut, self.tie); }
  };

  std::vector<Node> nodes;
  std::vector<Entry> arrays;

  static auto fields(auto& self) { return std::tie(self.nodes, self.arrays); }
};

/// Stands for the contents of a shard when replicas are compared.
struct Fingerprint {
  std::int64_t bytes = 0;
  std::uint32_t crc = 0;

  auto operator<=>(const Fingerprint&) const = default;
  static auto fields(auto& self) { return std::tie(self.bytes, self.crc); }
};

/// For each array. Every value has one, and a tensor may if this rank holds it whole.
using Fingerprints = std::vector<std::optional<Fingerprint>>;

struct Contents {
  Fingerprints fingerprints;
  /// For each array that has opaque shards, in ascending order: the size of each box of its cut.
  std::vector<std::pair<int, Dims>> opaque_bytes;

  static auto fields(auto& self) { return std::tie(self.fingerprints, self.opaque_bytes); }
};

/// Each is the distinct boxes, none empty, that a rank holds of the tensors with that cut.
using Cuts = std::vector<std::vector<Box>>;

/// The Cuts, and then each section's Outline and Contents, all encoded.
Pool::Parts describe(const State& state, const Fingerprints& fingerprints);

/// Whether each array of the state is a value.
std::vector<bool> find_values(const State& state);

}  // namespace shardkeep
