#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

/// Uses the system's libzstd, which is looked for at the first call. The Python package index has
/// none to link against, and few checkpoints need it.
std::string decompress_zstd(std::string_view frames);

}  // namespace shardkeep
