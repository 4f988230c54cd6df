// From the object that was given to torch.save to a tree of tensors and values.
#pragma once

#include <map>
#include <string>

#include "formats/manifest_builder.h"
#include "formats/torch/pickle.h"

namespace shardkeep {

/// Containers are entered as a save enters them. If the tree has a root already, the pickle's own
/// is merged into it.
void add_torch_tree(ManifestBuilder& builder, const Pickle& pickle, int file,
                    const std::map<std::string, Extent>& storages);

}  // namespace shardkeep
