// Puts a DeepSpeed checkpoint together as the state of an ordinary torch job:
//
//   model      the module's state dict. A trained parameter is its master weight.
//   optimizer  "state" and "param_groups", with the parameters' names for keys
//   and so on  whatever else the model file has, such as global_steps and the user's own state
#pragma once

#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// Builds the manifest from the headers of a step's files. Throws, and names a file, unless they
/// are all there and of one save.
Manifest read_deepspeed(const std::vector<Header>& headers);

}  // namespace shardkeep
