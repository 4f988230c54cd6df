// Reads stock DCP's .metadata, or the __N.metadata of a save without collectives.
#pragma once

#include <vector>

#include "formats/manifest_builder.h"

namespace shardkeep {

/// The traits of stock DCP, and of a format that is built on it.
constexpr FormatTraits stock_dcp_traits(std::string_view name) {
  return {.name = name,
          .records_dcp_names = true,
          .drops_empty_mappings = true,
          .may_hide_subclasses = true,
          .may_have_longer_files = true,
          .has_files_beside_index = true,
          .is_stock_dcp = true,
          .unverifiable =
              "Stock DCP's index has no checksum, and nothing ties a data file to one save: a file "
              "of an earlier save with the same shapes goes unnoticed."};
}

/// Builds the manifest of a checkpoint of stock DCP. Each header is a whole index, and they must
/// come in the order of their ranks. Where several have the same data, `rank` gets that of its own
/// index, as from stock DCP. Throws ErrorCode::FileLost if the index of a rank is missing between
/// others.
Manifest read_stock_indexes(std::vector<Header> indexes, int rank);

}  // namespace shardkeep
