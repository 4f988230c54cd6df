// Groups whose ranks are threads of one process.
#pragma once

#include <memory>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

/// One Group for each of `size` ranks that are threads of this process. A call that acts alone uses
/// a group of size 1.
/// With `ranks_per_host`, the groups have Combiners, whatever their size.
std::vector<std::unique_ptr<Group>> make_thread_groups(int size, int ranks_per_host = 0);

}  // namespace shardkeep
