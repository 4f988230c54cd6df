// How `convert` knows its own files again, which are the only ones that it may replace.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// The other files that were written with a folder's weights: each name with its fingerprint.
using FileRecord = std::map<std::string, std::string>;
std::string record_entry(std::string_view contents);

/// The keys of a safetensors file's metadata. The stamp covers the very text of the header, so it
/// does not survive another program's saving the file again, even with the same metadata.
inline constexpr const char* kStampKey = "shardkeep";
inline constexpr const char* kRecordKey = "shardkeep.files";
std::string blank_stamp();
std::string encode_record(const FileRecord& record);
/// Pads a header that has a blank stamp, and fills that in.
void stamp_header(std::string& header);

/// Nothing unless `convert` wrote this safetensors file.
std::optional<FileRecord> read_safetensors_stamp(Store& store, const std::string& name);

/// An entry in the zip of a torch.save file, which torch ignores and does not write again.
inline constexpr const char* kStampEntry = ".shardkeep";
bool has_torch_stamp(Store& store, const std::string& name);

}  // namespace shardkeep
