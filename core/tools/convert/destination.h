// What a conversion may do at its destination: it replaces only its own earlier output of the same
// kind, and never a file that it is reading, by whatever name.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/exporters.h"
#include "tools/convert/provenance.h"

namespace shardkeep {

/// What the destination's directory has. Throws if it is a file.
Listing list_destination(Store& directory);

/// Each of these throws unless the conversion may go ahead, and deletes nothing.

/// For one file. Returns its name if it is there already.
std::vector<std::string> check_file_destination(const Export& job, Store& parent,
                                                const std::string& name);

/// The earlier output in a folder of safetensors.
struct EarlierFolder {
  std::vector<std::string> weights;
  /// The other files that were written with those, and have not been changed since, with the index.
  FileRecord files;
};
/// What the index of a folder records as its kind.
const char* folder_kind(const Export& job);
EarlierFolder check_folder_destination(const Export& job, Store& directory);

/// For a checkpoint of shardkeep's. Returns the name of the earlier one's manifest, or "".
std::string check_checkpoint_destination(const Export& job, Store& directory);

[[noreturn]] void fail_for_strangers_file(const std::string& path);

/// The permissions of new files with tensors: those of `replaced`, if that is not empty. The group
/// and others get none if the source's file, or a directory on the way to it, keeps them out.
FileMode mode_for_tensors(const Export& job, Store& directory, const std::string& replaced);

}  // namespace shardkeep
