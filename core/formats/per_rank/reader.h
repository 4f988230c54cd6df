// Joins the files of all ranks into one checkpoint, with a top-level key for each item.
//
// The shards of a DTensor become the pieces of one tensor. Any other entry is stored once if it is
// the same in all files, and otherwise has a version for each rank, as a random state does.
#pragma once

#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// Builds the manifest. Throws, and names a file, if one is missing or is seen to be of another
/// save.
Manifest read_rank_files(const std::vector<Header>& headers);

}  // namespace shardkeep
