// A rank's state as it is told to rank 0, in two parts. The Outline is usually the same on many
// ranks, and travels once for them all; the Holdings are the rank's own.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "plan/state.h"

namespace shardkeep {

struct Outline {
  struct Entry {
    std::string dtype;  // empty for a value, as is its shape
    Dims shape;
    int cut = 0;  // into Holdings::cuts
    int tie = 0;  // equal for tied arrays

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

struct Holdings {
  /// Each is the distinct boxes, none empty, that this rank holds of the tensors with that cut.
  std::vector<std::vector<Box>> cuts;
  /// For each array. Every value has one, and a tensor may if this rank holds it whole.
  std::vector<std::optional<Fingerprint>> fingerprints;
  /// For each array that has opaque shards, in ascending order: the size of each box of its cut.
  std::vector<std::pair<int, std::vector<std::int64_t>>> opaque_bytes;

  static auto fields(auto& self) {
    return std::tie(self.cuts, self.fingerprints, self.opaque_bytes);
  }
};

/// Leaves the fingerprints unset.
std::pair<Outline, Holdings> describe(const State& state);

/// Whether each array of the state is a value.
std::vector<bool> find_values(const State& state);

}  // namespace shardkeep
