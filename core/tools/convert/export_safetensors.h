// Writing one safetensors file, alone or as a shard of a folder.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/convert/model_config.h"
#include "tools/convert/provenance.h"

namespace shardkeep {

struct SafetensorsFile {
  std::string name;
  std::vector<NamedArray> tensors;
  /// A name that is not stored, and the stored one that it is tied to.
  std::map<std::string, std::string> aliases = {};
  /// For a file on its own. The stamp precedes the tensors, so those are read twice.
  bool is_stamped = false;
};

/// The plan's tensors. Throws if safetensors cannot hold them, and warns of the values.
std::vector<NamedArray> list_tensors(const Export& job);

/// Counts these tensors as the conversion's work, and returns their bytes.
std::int64_t announce_tensors(const Export& job, const std::vector<NamedArray>& tensors);

/// Returns the file's entry for a FileRecord.
std::string write_safetensors(const Export& job, Output& output, SafetensorsFile file);

}  // namespace shardkeep
