// Reads stock DCP's .metadata, or the __N.metadata of a save without collectives.
#pragma once

#include <vector>

#include "formats/manifest_builder.h"

namespace shardkeep {

/// Builds the manifest of a checkpoint of stock DCP. Each header is a whole index, and they must
/// come in the order of their ranks. Where several have the same data, `rank` gets that of its own
/// index, as from stock DCP. Throws ErrorCode::FileLost if the index of a rank is missing between
/// others.
Manifest read_stock_indexes(std::vector<Header> indexes, int rank);

}  // namespace shardkeep
