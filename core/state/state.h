// What one rank hands to a save, or offers to a load.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "manifest/tree.h"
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
  /// Whether Stager::sum_blocks takes it. Otherwise it is staged for its fingerprint.
  bool is_hashed_on_device = false;
  /// False if this rank holds no shard and its object does not tell the dtype. It then fits any.
  bool has_dtype = true;

  [[nodiscard]] bool holds_elements() const;
  /// Equal for tied arrays, and empty for one that cannot be told to be tied.
  [[nodiscard]] std::string identity() const;
};

/// What a load may do to a node of the state that it fills.
enum class Fit : std::uint8_t {
  Exact,     // its keys must be those that were saved
  Grows,     // it also takes saved keys that it lacks
  Follows,   // it is plain data, or a tensor that may change size, and becomes what was saved
  Replaced,  // it has tensors to fill if they fit, but its keys and dtypes become the saved ones
  TakesAll,  // it is None, and stands for whatever any rank saved there
  IfSaved,   // it is None, and takes what was saved there if anything was
  Unsaved,   // it is known to be missing, whatever was saved under its key
  Ignored,   // the caller has read what was saved there by other means
};

struct State {
  std::vector<Node> nodes;
  std::vector<LocalArray> arrays;
  /// Only for a load: one for each node.
  std::vector<Fit> fits;
  /// Only for a load: from the node of a parameter's moments to the tensor node of that parameter.
  /// New moments will be sharded like it.
  std::map<int, int> parameter_of = {};
};

/// Throws, naming the key, unless every shard lies within its tensor.
void check_shards(const State& state);

}  // namespace shardkeep
