// Makes the manifest of an Orbax checkpoint, in which each chunk of an array is a piece.
#pragma once

#include <string>

#include "formats/format_table.h"

namespace shardkeep {

/// Reads the bytes of the Header, which are the entries of all items of the step in `store`.
std::string read_orbax_header(Store& store);

Manifest read_orbax(const Header& header);

}  // namespace shardkeep
