// Which files make up the foreign checkpoint at a path, and their manifest.
#pragma once

#include <string>
#include <vector>

#include "formats/manifest_builder.h"
#include "manifest/file_names.h"
#include "store/store.h"

namespace shardkeep {

/// The files whose headers describe a checkpoint, or else why there is none.
struct Discovery {
  std::vector<std::string> files;
  std::string instead;
  ErrorCode cause = ErrorCode::NoCheckpoint;
  /// Whether the directory has nothing but a run's steps to offer.
  bool is_run = false;
};

/// For a store whose root is a file.
Discovery discover_at_file(Store& store);

/// For a directory that has neither a whole manifest nor a DCP index. The model is the file that
/// transformers would take. Any other file is taken only if nothing else could be meant.
Discovery discover_in_directory(Store& store, const Listing& listing);

/// As DCP's Hugging Face reader has it: all safetensors files in the directory.
Discovery discover_all_safetensors(const Listing& listing);

/// The size of the set that a file is one of, as its name tells; otherwise 1.
std::size_t size_of_set(const std::string& name);

/// For each numbered set of which `names` has too few files, a sentence that says so.
std::vector<std::string> describe_partial_sets(const std::vector<std::string>& names);

/// A Header, and the format that it is of.
using TypedHeader = std::pair<Format, Header>;

TypedHeader read_header(Store& store, const std::string& name);

/// `rank` is the one that loads.
Manifest read_foreign(std::vector<TypedHeader> headers, int rank);

}  // namespace shardkeep
