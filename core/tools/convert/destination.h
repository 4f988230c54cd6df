// What a conversion may do at its destination: it replaces only its own earlier output of the same
// kind, and never a file that it is reading, by whatever name.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/exporters.h"
#include "tools/convert/provenance.h"

namespace shardkeep {

// Each check_*_destination() throws unless the conversion may go ahead, and deletes nothing.

/// Checks the place for the single file `name`. Returns that name if the file is to be replaced,
/// and otherwise nothing.
std::vector<std::string> check_file_destination(const Export& job, Store& parent,
                                                const std::string& name);

/// The output of an earlier conversion in a folder of safetensors.
struct EarlierFolder {
  std::vector<std::string> weights;
  /// The index and the companions, as far as they have not been changed since.
  FileRecord files;
};
/// Checks the place for a folder of safetensors, and returns what is to be replaced there.
EarlierFolder check_folder_destination(const Export& job, Store& directory);

/// Checks the place for a native checkpoint. Returns the name of the manifest to replace, or "".
std::string check_checkpoint_destination(const Export& job, Store& directory);

/// Whether the file is a conversion's output for torch.load, with no byte changed. Reads all of it.
bool is_unchanged_torch_file(const ToolContext& context, Store& parent, const std::string& name);

/// Deletes the weights and scratch files in a folder without an index, as a killed export leaves
/// it. Returns whether it had no index. The caller must know that the folder is for an export.
bool clear_unfinished_export(const ToolContext& context, Store& directory);

/// Deletes an export, finished or not, and then its folder if that is empty.
void remove_export(const ToolContext& context, Store& directory);

/// "hf" or "safetensors", which a folder's index records so that neither replaces the other.
const char* folder_kind(const Export& job);

/// Throws that `path` is in the way, and is not convert's to replace. If the path is a directory,
/// `what` says what lies there, as in "a checkpoint in ".
[[noreturn]] void fail_to_replace(const std::string& path, const std::string& what = "");

/// The permissions of new files with tensors: those of `replaced`, if that is not empty. The group
/// and others get none if the source's file, or a directory on the way to it, keeps them out.
FileMode mode_for_tensors(const Export& job, Store& directory, const std::string& replaced);

}  // namespace shardkeep
