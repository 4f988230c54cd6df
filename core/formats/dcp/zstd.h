// Decompresses the items that stock DCP's zstd extension has written.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

/// Decompresses one item, whose index says that its elements take `element_bytes`. Throws
/// ErrorCode::Damaged for a bad frame, and ErrorCode::Unsupported if the item holds far more than
/// that, or if the system has no libzstd.
///
/// The library is opened at the first call. The Python package index has none to link against, and
/// few checkpoints need it.
std::string decompress_zstd(std::string_view frames, std::int64_t element_bytes);

}  // namespace shardkeep
