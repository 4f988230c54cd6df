// What a path that the user has typed stands for: a checkpoint, one of its files, or a run's step.
#pragma once

#include <string>

#include "store/store.h"

namespace shardkeep {

/// Whether the store's root is a directory that can be listed. Any failure counts as "no".
bool is_listable(Store& store);

/// Whether a Manager would give a step's directory this name, as in "step-7".
bool is_native_step_name(const std::string& name);
/// Whether a Manager or torch_xla's would. The latter uses the bare number.
bool is_step_name(const std::string& name);

/// If the name of `path` shows that it is one of a checkpoint's files, the checkpoint's directory.
/// Otherwise `path` itself. No storage is touched.
std::string enclosing_checkpoint(const std::string& path);

}  // namespace shardkeep
