// The manifest as it is stored: JSON that opens with its own checksum.
#pragma once

#include <string>
#include <string_view>

#include "format/manifest.h"

namespace shardkeep {

inline constexpr int kFormatVersion = 1;

/// `files` stand in for the manifest's own.
std::string encode_manifest(const Manifest& manifest, const std::vector<DataFile>& files);
inline std::string encode_manifest(const Manifest& manifest) {
  return encode_manifest(manifest, manifest.files);
}

/// Whether `text` matches its checksum. Every format version will keep this test.
bool is_whole_manifest(std::string_view text);

/// Checks everything, so that later code may trust the result.
Manifest decode_manifest(std::string_view text);

}  // namespace shardkeep
