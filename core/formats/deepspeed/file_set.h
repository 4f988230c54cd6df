// The files of one DeepSpeed checkpoint, by their names.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/deepspeed/file_names.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {

/// One file for each data-parallel rank, in their order.
using RankFiles = std::vector<const TorchFile*>;

/// Parses the headers of a step's files. Its methods take names within the step's directory.
class FileSet {
 public:
  /// `builder` must outlive this object.
  FileSet(ManifestBuilder& builder, const std::vector<Header>& headers);

  /// Null if there is no such file.
  [[nodiscard]] const TorchFile* find(const std::string& name) const;
  /// The same, but throws ErrorCode::FileLost. `way_out` is added to the message.
  [[nodiscard]] const TorchFile& get(const std::string& name, std::string_view way_out = "") const;

  /// Any one of the files of this kind, or null.
  [[nodiscard]] const TorchFile* find_any(const RankedName& kind) const;
  /// The files of this kind. Throws unless there is one for each of `ranks`, and no other.
  [[nodiscard]] RankFiles of_all_ranks(const RankedName& kind, std::int64_t ranks) const;

  /// The names of the files in a subdirectory.
  [[nodiscard]] std::vector<std::string> list(const std::string& directory) const;

 private:
  /// What leads from the store to the step's directory, and what leads to that in a full path.
  std::string prefix_;
  std::string path_prefix_;
  std::map<std::string, TorchFile> files_;
};

/// Throws ErrorCode::Damaged unless all files have the same count of steps. `counts` has one for
/// each, or nothing for a file that has none. The error blames a file that most others contradict.
void require_one_step(const RankFiles& files, const std::vector<std::optional<double>>& counts);

}  // namespace shardkeep
