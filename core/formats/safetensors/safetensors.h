// Reads safetensors files, and the JSON index of a Hugging Face folder.
//
// A file is the length of its header in 8 bytes, the header, and then the tensors back to back. The
// header is JSON, with each tensor's dtype, shape and range of bytes. There is no checksum.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/manifest_builder.h"
#include "store/store.h"

namespace shardkeep {

/// Whether a file that begins with `head` is a safetensors file.
bool is_safetensors_file(std::string_view head);

/// Throws ErrorCode::Unsupported for a header that is past the format's own limit.
void require_short_safetensors_header(std::int64_t bytes);

/// Reads the JSON at the start of a file.
std::string read_safetensors_header(FileReader& file);

/// Builds the manifest. Files may hold different tensors or, as DCP writes them, different shards
/// of the same ones. Throws ErrorCode::Conflict if two hold the same.
Manifest read_safetensors(const std::vector<Header>& headers);

/// The dtype as a header spells it, such as "F32". Empty if the format lacks it.
std::string_view safetensors_code(const DType& dtype);

/// The files that an index such as model.safetensors.index.json names.
std::vector<std::string> files_in_json_index(std::string_view text);

/// For each key in such an index, its file.
std::map<std::string, std::string> weight_map_in(std::string_view index);

}  // namespace shardkeep
