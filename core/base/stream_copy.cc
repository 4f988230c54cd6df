// Non-temporal stores on x86-64, and a plain memcpy elsewhere.
#include "base/stream_copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "base/limits.h"
#include "base/workers.h"

namespace shardkeep {
namespace {

/// Calls `work` with the start and the length of each part of so many bytes, on all threads.
void for_each_part(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& work) {
  constexpr std::size_t kPart = limits::kCopyBytes;
  if (bytes <= kPart) {
    work(0, bytes);
    return;
  }
  Workers(usable_threads(), (bytes + kPart - 1) / kPart, [&](const Workers::Context& context) {
    const std::size_t start = context.task * kPart;
    work(start, std::min(kPart, bytes - start));
  }).wait([] {});
}

}  // namespace

void stream_copy(std::byte* target, const std::byte* source, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __x86_64__
  constexpr std::size_t kLine = 64;
  if (reinterpret_cast<std::uintptr_t>(target) % kLine == 0) {
    for (; done + kLine <= bytes; done += kLine) {
      const auto* from = reinterpret_cast<const __m128i*>(source + done);
      auto* to = reinterpret_cast<__m128i*>(target + done);
      for (std::size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
        _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

void parallel_stream_copy(std::byte* target, const std::byte* source, std::size_t bytes) {
  for_each_part(bytes, [&](std::size_t start, std::size_t length) {
    stream_copy(target + start, source + start, length);
  });
}

void touch_pages(std::byte* memory, std::size_t bytes) {
  for_each_part(bytes, [&](std::size_t start, std::size_t length) {
    for (std::size_t at = 0; at < length; at += limits::kAlignment) memory[start + at] = {};
  });
}

}  // namespace shardkeep
