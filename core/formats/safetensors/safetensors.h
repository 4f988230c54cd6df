// Reads safetensors files, and the JSON index of a Hugging Face folder.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/manifest_builder.h"
#include "store/store.h"

namespace shardkeep {

void require_short_safetensors_header(std::int64_t bytes);

/// The bytes of a Header: the file's JSON.
std::string read_safetensors_header(FileReader& file);

/// Files may hold different tensors, or, as DCP writes them, different shards of the same ones.
Manifest read_safetensors(const std::vector<Header>& headers);

/// As a header spells the dtype. Empty if it cannot.
std::string_view safetensors_code(const DType& dtype);

/// The files that an index such as model.safetensors.index.json names.
std::vector<std::string> files_in_json_index(std::string_view text);

/// For each key, its file.
std::map<std::string, std::string> weight_map_in(std::string_view index);

}  // namespace shardkeep
