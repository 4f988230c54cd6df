// Writes one safetensors file, alone or as a part of a folder.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/convert/model_config.h"
#include "tools/convert/provenance.h"

namespace shardkeep {

/// What one file is to hold.
struct SafetensorsFile {
  std::string name;
  std::vector<NamedArray> tensors;
  /// From each name that is not stored to the stored one that it is tied to.
  std::map<std::string, std::string> aliases = {};
  /// Whether the file carries its own stamp (provenance.h), as one outside a folder must. The stamp
  /// precedes the tensors, so those are read twice.
  bool is_stamped = false;
};

/// The plan's tensors. Throws if safetensors cannot hold them, and warns that values are left out.
std::vector<NamedArray> list_tensors(const Export& job);

/// Counts these tensors into the progress bar and the result.
void announce_tensors(const Export& job, const std::vector<NamedArray>& tensors);

/// A safetensors file as it lies: its header, and then the elements of each tensor in turn.
struct SafetensorsLayout {
  std::string head;
  std::vector<NamedArray> tensors;
  std::int64_t file_bytes = 0;
};
SafetensorsLayout lay_out_safetensors(const Export& job, SafetensorsFile file);

/// Writes the file to `output`, and returns its entry for a FileRecord.
std::string write_safetensors(const Export& job, Output& output, const SafetensorsFile& file);

}  // namespace shardkeep
