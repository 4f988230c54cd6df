// Non-temporal stores on x86-64, and a plain memcpy elsewhere.
#include "base/stream_copy.h"

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace shardkeep {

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

}  // namespace shardkeep
