// Reads an OCDBT, tensorstore's key-value store. It is a B+tree whose nodes and large values lie in
// data files with random names. manifest.ocdbt leads to the root of the newest version.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "store/store.h"

namespace shardkeep {

/// Where the value of a key lies.
struct StoredValue {
  /// A name in the store. For an inline value, the file of the node that has it.
  std::string file;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// The value itself, if it is small enough to lie within a node.
  std::optional<std::string> inline_bytes = {};

  static auto fields(auto& self) {
    return std::tie(self.file, self.offset, self.bytes, self.inline_bytes);
  }
};

inline constexpr const char* kOcdbtManifestName = "manifest.ocdbt";

/// Reads all keys of the OCDBT in the directory `prefix`, which is empty or ends in a slash. Every
/// node is checked against its checksum. Throws, and names the file, if one is missing or damaged.
std::map<std::string, StoredValue> read_ocdbt(Store& store, const std::string& prefix);

/// The CRC-32C that ends each manifest and node.
std::uint32_t crc32c(std::string_view bytes);

}  // namespace shardkeep
