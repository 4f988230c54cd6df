// Groups whose ranks are threads of one process.
#pragma once

#include <memory>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

/// One Group for each of `size` ranks that are threads of this process. A call that acts alone uses
/// a group of size 1.
std::vector<std::unique_ptr<Group>> make_thread_groups(int size);

}  // namespace shardkeep
