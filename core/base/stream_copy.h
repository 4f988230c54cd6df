// Copying memory without filling the processor's cache.
#pragma once

#include <cstddef>

namespace shardkeep {

/// Copies as memcpy does, to a target that the processor will not read soon. Non-temporal stores
/// bypass the cache, which spares reading the target first. glibc uses them only for far larger
/// blocks.
void stream_copy(std::byte* target, const std::byte* source, std::size_t bytes);

/// The same on all threads, for a large block.
void parallel_stream_copy(std::byte* target, const std::byte* source, std::size_t bytes);

/// Has all threads make the system provide the pages of this memory, whose contents are lost.
void touch_pages(std::byte* memory, std::size_t bytes);

}  // namespace shardkeep
