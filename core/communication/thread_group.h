#pragma once

#include <memory>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

/// The Groups of `size` ranks that are threads of this process. Size 1 is a rank on its own.
std::vector<std::unique_ptr<Group>> make_thread_groups(int size);

}  // namespace shardkeep
