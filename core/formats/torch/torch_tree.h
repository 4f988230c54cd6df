// Turns the object that was given to torch.save into a tree of tensors and values.
#pragma once

#include <map>
#include <string>

#include "formats/manifest_builder.h"
#include "formats/torch/pickle.h"

namespace shardkeep {

/// Adds the object in the pickle of file number `file`, whose storages are given by key. Containers
/// are entered as a save enters them. If the tree has a root already, the pickle's is merged into
/// it, and a key that both have is ErrorCode::Conflict.
void add_torch_tree(ManifestBuilder& builder, const Pickle& pickle, int file,
                    const std::map<std::string, Extent>& storages);

}  // namespace shardkeep
