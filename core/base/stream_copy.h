#pragma once

#include <cstddef>

namespace shardkeep {

/// As memcpy, for a target that will not be read soon. It writes past the cache, which spares
/// reading the target first. glibc does so only for far larger blocks.
void stream_copy(std::byte* target, const std::byte* source, std::size_t bytes);

}  // namespace shardkeep
