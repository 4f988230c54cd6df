// How `convert` proves that it wrote every byte of a file, which it must before it replaces one.
//
// A single file carries a stamp: the fingerprint of the whole file, taken while the stamp's own
// digits were zeros. In a folder the index has the stamp, and a record of all the other files.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// A fingerprint of data that arrives in slices of any size: a hash chain over segments of a fixed
/// size. It buffers at most one segment.
class RunningFingerprint {
 public:
  void add(Bytes data);
  /// The fingerprint of all data so far, as 32 hexadecimal digits.
  [[nodiscard]] std::string hex() const;

 private:
  /// The fingerprint of all whole segments.
  std::string folded_;
  /// The start of the next segment.
  std::string rest_;
};

/// The files of a folder that `convert` wrote: each name with its fingerprint.
using FileRecord = std::map<std::string, std::string>;
/// The entry of a FileRecord for a file with these contents.
std::string record_entry(std::string_view contents);
/// Whether the file still has the fingerprint `entry`, for which it is read whole. False also if it
/// is missing, a link, or reached through a link.
bool matches_record(Store& store, const std::string& name, const std::string& entry);
/// Whether the name, or the subfolder that it lies in, is a link.
bool leads_through_link(Store& store, const std::string& name);

/// The keys in the metadata of a safetensors file or an index.
inline constexpr const char* kStampKey = "shardkeep";
inline constexpr const char* kRecordKey = "shardkeep.files";
inline constexpr const char* kFolderKindKey = "shardkeep.to";

/// A stamp whose digits are zeros.
std::string blank_stamp();
/// Puts the fingerprint of the whole file into the last blank stamp of `text`, a part of that file.
void fill_stamp(std::string& text, const std::string& fingerprint);

/// Whether `convert` wrote this single file, and no byte has changed. Reads the whole file.
bool has_safetensors_stamp(Store& store, const std::string& name);
/// The same for a torch.save file, whose stamp is the comment of the last entry in its zip.
bool has_torch_stamp(Store& store, const std::string& name);

/// What the index of a folder says of the conversion that wrote it.
struct FolderRecord {
  /// "hf" or "safetensors".
  std::string kind;
  /// The files that it wrote, including the index.
  FileRecord files;
};
/// Reads that from the folder's index. Nothing unless `convert` wrote the index, and no byte of it
/// has changed.
std::optional<FolderRecord> read_folder_record(Store& directory, const std::string& index_name);

}  // namespace shardkeep
