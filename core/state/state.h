// What one rank hands to a save, or offers to a load: the caller's tree, as the core sees it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "geometry/view.h"
#include "manifest/tree.h"

namespace shardkeep {

/// A tensor, or a pickled value as uint8 bytes, with the shards of it that this rank holds. The
/// memory is the caller's.
struct LocalArray {
  const DType* dtype = nullptr;
  /// The shape of the whole tensor.
  Dims shape = {};
  /// A shard may be empty, and two shards have the same box if two devices hold it.
  std::vector<View> shards = {};
  /// The host memory that the shards take while a Stager has them staged, which is the only time
  /// that they have addresses. Zero if they lie in host memory anyway.
  std::int64_t staged_bytes = 0;
  /// For an array on a device, a name that is equal for arrays in the same memory. Empty if the
  /// adapter cannot tell.
  std::string device_identity = {};
  /// True if a Stager can stage any box of a shard by itself.
  bool is_sliceable = false;
  /// True if Stager::sum_blocks() takes this array. Any other is staged for its fingerprint.
  bool is_hashed_on_device = false;
  /// False if this rank holds no shard and its object does not tell the dtype. Such an array fits
  /// any dtype.
  bool has_dtype = true;

  [[nodiscard]] bool holds_elements() const;
  /// Returns a string that is equal for tied arrays, which are one memory under several keys. The
  /// string is empty if there is no way to tell.
  [[nodiscard]] std::string identity() const;
};

/// What a load may do to a node of the state that it fills.
enum class Fit : std::uint8_t {
  /// The node's keys must be those that were saved.
  Exact,
  /// The node also takes saved keys that it lacks.
  Grows,
  /// The node is plain data, or a tensor that may change size, and becomes what was saved.
  Follows,
  /// The node's tensors are filled if they fit, but its keys and dtypes become the saved ones.
  Replaced,
  /// The node is None, and stands for whatever any rank saved there.
  TakesAll,
  /// The node is None, and takes what was saved there if anything was.
  IfSaved,
  /// The node is known to be missing, whatever was saved under its key.
  Unsaved,
  /// The caller has read what was saved there by other means.
  Ignored,
};

/// One rank's tree. Each node comes after its parent, and Node::array is a position in `arrays`.
struct State {
  std::vector<Node> nodes = {};
  std::vector<LocalArray> arrays = {};
  /// The Fit of each node. A save ignores these.
  std::vector<Fit> fits = {};
  /// For a load, maps the node of a parameter's optimizer moments to the tensor node of that
  /// parameter. New moments will be sharded like the parameter.
  std::map<int, int> parameter_of = {};
};

/// Checks one rank's state. Throws Usage for a shard that lies outside its tensor, and Unsupported
/// for a tree, shape or value beyond the limits.
void check_shards(const State& state);

}  // namespace shardkeep
