// Reads stock DCP's .metadata, or the __N.metadata of a save without collectives.
#pragma once

#include <vector>

#include "formats/manifest_builder.h"

namespace shardkeep {

/// Each header is a whole index, and they come in the order of their ranks. Where several have the
/// same data, `rank` gets that of its own index, as from stock DCP.
Manifest read_stock_indexes(const std::vector<Header>& indexes, int rank);

}  // namespace shardkeep
