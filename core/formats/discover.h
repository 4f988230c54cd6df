// The steps from a path to the manifest of a foreign checkpoint: discover its files, read the
// header of each, and build the manifest. Each step asks the rows of formats/format_table.h.
//
// None is collective: load/resolve.cc decides which rank takes which step.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/format_table.h"
#include "formats/model_search.h"

namespace shardkeep {

/// Discovers the checkpoint in a store whose root is a file: that file, or the files that it names
/// if it is a JSON index. Throws as format_of_file() does.
Discovery discover_at_file(Store& store);

/// Discovers the checkpoint in a directory that has neither a valid manifest nor a DCP index.
Discovery discover_in_directory(Store& store, const Listing& listing);

/// Whether a directory is a step or a run of another stack, such as DeepSpeed, whole or not.
bool holds_other_stacks_checkpoint(Store& store, const Listing& listing);

/// A Header, and the format that it is in.
using TypedHeader = std::pair<Format, Header>;

/// Reads a file's header, and recognises its format unless the Discovery has given that. Throws
/// ErrorCode::FileLost if the file is missing.
TypedHeader read_header(Store& store, const std::string& name,
                        std::optional<Format> discovered = std::nullopt);

/// Builds the manifest from one or more headers, without I/O. `rank` is the one that loads.
Manifest read_foreign(std::vector<TypedHeader> headers, int rank);

}  // namespace shardkeep
