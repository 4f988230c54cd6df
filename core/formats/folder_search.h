// Looking through a folder for anything that may be a checkpoint, of any program.
#pragma once

#include <functional>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// The path of the first thing in the folder, or a few levels below it, that looks like a
/// checkpoint; "" if there is none. It goes by names alone, and makes a bounded number of requests.
/// `is_skipped` is asked of each name at the top.
std::string find_anything_like_checkpoint(
    Store& folder, const std::function<bool(const std::string&)>& is_skipped);

}  // namespace shardkeep
