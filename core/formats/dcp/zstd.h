#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

/// Uses the system's libzstd, which is looked for at the first call. The Python package index has
/// none to link against, and few checkpoints need it.
///
/// The item's limit is on top of `element_bytes`, which its index says that it holds.
std::string decompress_zstd(std::string_view frames, std::int64_t element_bytes);

}  // namespace shardkeep
