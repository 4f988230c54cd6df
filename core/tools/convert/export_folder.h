// A folder of safetensors files with their index, and for Hugging Face the model's other files. As
// in Hugging Face's terms, a "shard" here is one of those files.
//
// One process writes a folder with export_safetensors_folder(). The steps are declared here for
// tools/export/, in which all ranks write one together.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/companions.h"
#include "tools/convert/export_safetensors.h"

namespace shardkeep {

/// All that is decided of a folder before any of it is written.
struct FolderContents {
  std::vector<NamedArray> tensors;
  decltype(SafetensorsFile::aliases) aliases;
  /// The companions that the destination does not have yet.
  Companions companions;
  /// The files that the index is to record. Each shard is added once it is written.
  FileRecord record;
  /// The files of an earlier output to delete, in order.
  std::vector<std::string> obsolete;
  FileMode mode;
};

/// Checks the destination and the model, and changes nothing.
FolderContents prepare_folder(const Export& job, Store& directory);

/// Groups the tensors into files, in their order. A tensor above the limit gets a file of its own.
std::vector<std::vector<NamedArray>> cut_into_shards(const Export& job,
                                                     const std::vector<NamedArray>& tensors);
/// The name of the shard with this number, counted from 0, among `count`.
std::string shard_name(const Export& job, std::size_t number, std::size_t count);

void write_companions(Output& output, const FolderContents& contents);
/// Writes the index, which has to be the last file of `output`. `shards` are in their order.
void write_index(const Export& job, Output& output,
                 const std::vector<std::vector<NamedArray>>& shards, const FileRecord& record);

}  // namespace shardkeep
