// What one rank hands to a save, or offers to a load.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "format/tree.h"
#include "geometry/view.h"

namespace shardkeep {

/// A tensor, or a value as uint8 bytes, and the parts of it that this rank holds.
struct LocalArray {
  const DType* dtype = nullptr;
  Dims shape;
  /// They may be empty, and may repeat a box.
  std::vector<View> shards;
  /// Zero if the shards lie in host memory. Otherwise they have addresses only while a Stager has
  /// staged them, and this is the host memory that they take meanwhile.
  std::int64_t staged_bytes = 0;
  /// Equal for staged arrays that are one and the same; empty if that is not known.
  std::string device_identity;
  /// Whether a Stager can stage any box of a shard by itself.
  bool is_sliceable = false;
  /// Whether its framework vouches for that. They are then compared only if all are, in full.
  bool has_equal_replicas = false;

  [[nodiscard]] bool holds_elements() const;
  /// Equal for tied arrays, and empty for one that cannot be told to be tied.
  [[nodiscard]] std::string identity() const;
};

/// What a load may do to a node of the state that it fills.
enum class Fit : std::uint8_t {
  Exact,     // its keys must be those that were saved
  Grows,     // it also takes saved keys that it lacks
  Follows,   // it is plain data or an empty placeholder, and becomes what was saved
  Replaced,  // it has tensors to fill, but its keys become those that were saved
  TakesAll,  // it is None, and stands for whatever any rank saved there
};

struct State {
  std::vector<Node> nodes;
  std::vector<LocalArray> arrays;
  /// Only for a load: one for each node.
  std::vector<Fit> fits;
};

/// Throws, naming the key, unless every shard lies within its tensor.
void check_shards(const State& state);

}  // namespace shardkeep
