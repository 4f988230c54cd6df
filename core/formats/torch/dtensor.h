// What the pickle of a DTensor says: which part of the whole tensor the saving rank had.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/torch/torch_tensor.h"

namespace shardkeep {

/// One rank's shard of a DTensor.
struct DTensorShard {
  /// Where the shard lies in the whole tensor. It may be empty.
  Box box = {};
  /// The plain tensor that has the shard's elements.
  TorchTensor local = {};
  /// How many ranks the DTensor's device mesh has.
  int mesh_ranks = 1;
  /// Why the shard is no box of plain elements, as the end of a sentence about its key. If this is
  /// set, `box` and `local` are not.
  std::string refusal = {};

  /// The shard, if `object` is a DTensor. `whole` is TorchTensor::of(object).
  static std::optional<DTensorShard> of(const PickleObject& object, const TorchTensor& whole);
};

/// What the device meshes in a pickle tell of the job that saved it.
struct MeshEvidence {
  /// The least world size that has room for all the meshes. 0 if the pickle has none.
  int world_size = 0;
  /// The rank that saved the pickle, if a mesh records it.
  std::optional<std::int64_t> rank = {};

  static MeshEvidence of(const Pickle& pickle);
};

}  // namespace shardkeep
