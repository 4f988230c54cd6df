// Looks through a folder for anything that may be a checkpoint, of any program. A manager does so
// before it takes a root without steps for that of a new run.
#pragma once

#include <functional>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// The path of the first thing in the folder, or a few levels below it, that looks like a
/// checkpoint; "" if there is none. The search goes by names alone, and makes a bounded number of
/// requests. It enters no folder at the top for whose name `is_skipped` is true.
std::string find_anything_like_checkpoint(
    Store& folder, const std::function<bool(const std::string&)>& is_skipped);

}  // namespace shardkeep
