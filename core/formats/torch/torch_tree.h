// Turns the object that was given to torch.save into a tree of tensors and values.
#pragma once

#include <map>
#include <string>

#include "formats/manifest_builder.h"
#include "formats/torch/torch_tensor.h"

namespace shardkeep {

/// Where the objects of one pickle come from.
struct PickleOrigin {
  int protocol = 0;
  /// The file's number in the manifest.
  int file = 0;
  std::map<std::string, Extent> storages = {};

  /// Where a storage lies. Throws ErrorCode::Damaged if the file lacks it.
  [[nodiscard]] const Extent& extent_of(const TorchStorage& storage) const;
  /// Where a plain tensor lies.
  [[nodiscard]] Placement place(const TorchTensor& tensor) const;
};

/// Adds an object, and all that it holds, as the child `key` of `parent`. Containers are entered as
/// a save enters them, and a DTensor becomes a tensor that has just this file's shard.
///
/// With the parent kNone, the object is the root. If the tree has one already, the two are merged,
/// and a key that both have is ErrorCode::Conflict.
void add_torch_tree(ManifestBuilder& builder, const PickleOrigin& origin,
                    const PickleObject& object, int parent, const Key& key);

}  // namespace shardkeep
