// CRC-32 by slicing-by-8 tables, which runs anywhere, and by folding with carry-less
// multiplication at three vector widths. The processor's best kernel is chosen at run time.
#include "base/crc32.h"

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace shardkeep {
namespace {

// Polynomials over GF(2) are bit-reflected throughout: the top bit is x^0.
constexpr std::uint32_t kPolynomial = 0xEDB88320;
constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t times_x(std::uint32_t a) { return (a >> 1U) ^ ((a & 1U) * kPolynomial); }

/// The product of two polynomials, modulo kPolynomial.
constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1U, b = times_x(b)) product ^= (a >> 31U) * b;
  return product;
}

/// x^exponent modulo kPolynomial, by repeated squaring.
constexpr std::uint32_t x_to_the(std::uint64_t exponent) {
  constexpr auto kSquares = [] {
    std::array<std::uint32_t, 64> squares{times_x(kOne)};
    for (std::size_t i = 1; i < squares.size(); ++i) {
      squares[i] = multiply(squares[i - 1], squares[i - 1]);
    }
    return squares;
  }();
  std::uint32_t power = kOne;
  for (; exponent != 0; exponent &= exponent - 1) {
    power = multiply(power, kSquares[std::countr_zero(exponent)]);
  }
  return power;
}

/// kTables[n][b]: what byte b adds to the remainder when n more bytes follow it.
constexpr auto kTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = times_x(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

/// Slicing-by-8: each step takes eight bytes, with one table lookup for each.
std::uint32_t crc_portable(Bytes data, std::uint32_t crc) {
  std::uint32_t state = ~crc;
  for (; data.size() >= 8; data = data.subspan(8)) {
    const std::uint64_t word = load_as<std::uint64_t>(data.data()) ^ state;
    state = 0;
    for (unsigned i = 0; i < 8; ++i) state ^= kTables[7 - i][(word >> (8 * i)) & 0xFFU];
  }
  for (const std::byte byte : data) {
    state = (state >> 8U) ^ kTables[0][(state ^ std::to_integer<std::uint32_t>(byte)) & 0xFFU];
  }
  return ~state;
}

/// copy_with_crc32() in two passes, for a kernel that cannot do both in one.
template <auto kRun>
std::uint32_t copy_then(MutableBytes target, const std::byte* source, std::uint32_t crc) {
  std::memcpy(target.data(), source, target.size());
  return kRun(target, crc);
}

#if defined(__x86_64__) || defined(__aarch64__)

// Folding: a 16-byte vector lane times x^distance is congruent to that lane moved `distance` bits
// down the message, where it is added to the data. The last lane goes through the tables.
using Pair = std::array<std::uint64_t, 2>;

/// The factors that move the two halves of a lane so many bytes down the message.
constexpr Pair fold_factors(std::uint64_t distance_bytes) {
  return {std::uint64_t{x_to_the((8 * distance_bytes) + 32)} << 1U,
          std::uint64_t{x_to_the((8 * distance_bytes) - 32)} << 1U};
}

constexpr Pair kBy16 = fold_factors(16);
constexpr Pair kBy64 = fold_factors(64);

#ifdef __x86_64__
#define SHARDKEEP_CLMUL __attribute__((target("pclmul")))
using Lane = __m128i;

SHARDKEEP_CLMUL Lane fold(Lane lane, const Pair& factors, Lane next) {
  const Lane by = load_as<Lane>(factors.data());
  return _mm_clmulepi64_si128(lane, by, 0x00) ^ _mm_clmulepi64_si128(lane, by, 0x11) ^ next;
}
#else
#ifdef __clang__
#define SHARDKEEP_CLMUL __attribute__((target("aes")))
#else
#define SHARDKEEP_CLMUL __attribute__((target("+crypto")))
#endif
using Lane = uint64x2_t;

SHARDKEEP_CLMUL Lane fold(Lane lane, const Pair& factors, Lane next) {
  return vreinterpretq_u64_p128(vmull_p64(vgetq_lane_u64(lane, 0), factors[0])) ^
         vreinterpretq_u64_p128(vmull_p64(vgetq_lane_u64(lane, 1), factors[1])) ^ next;
}
#endif

Lane lane_at(Bytes data, std::size_t lane) { return load_as<Lane>(data.data() + (16 * lane)); }

/// Folds four lanes side by side, which hides the latency of the multiplications.
SHARDKEEP_CLMUL std::uint32_t crc_clmul(Bytes data, std::uint32_t crc) {
  if (data.size() < 64) return crc_portable(data, crc);
  const Pair seed{~crc, 0};
  Lane a = lane_at(data, 0) ^ load_as<Lane>(seed.data());
  Lane b = lane_at(data, 1);
  Lane c = lane_at(data, 2);
  Lane d = lane_at(data, 3);
  for (data = data.subspan(64); data.size() >= 64; data = data.subspan(64)) {
    a = fold(a, kBy64, lane_at(data, 0));
    b = fold(b, kBy64, lane_at(data, 1));
    c = fold(c, kBy64, lane_at(data, 2));
    d = fold(d, kBy64, lane_at(data, 3));
  }
  a = fold(fold(fold(a, kBy16, b), kBy16, c), kBy16, d);
  for (; data.size() >= 16; data = data.subspan(16)) a = fold(a, kBy16, lane_at(data, 0));
  const auto last = load_as<std::array<std::byte, 16>>(&a);
  return crc_portable(data, crc_portable(last, ~0U));
}
#endif

#ifdef __x86_64__
// For processors that multiply several lanes at once but lack AVX-512, such as AMD's Zen 3.
#define SHARDKEEP_DOUBLE_CLMUL __attribute__((target("avx2,vpclmulqdq")))

template <bool kCopies>
SHARDKEEP_DOUBLE_CLMUL __m256i two_lanes_at(std::size_t at, const std::byte* data,
                                            std::byte* copy) {
  // NOLINTNEXTLINE(misc-const-correctness): the asm writes it
  __m256i lanes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + at));
  if constexpr (kCopies) {
    asm("" : "+x"(lanes));  // loaded just once, as another thread may be changing the source
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(copy + at), lanes);
  }
  return lanes;
}

SHARDKEEP_DOUBLE_CLMUL __m256i fold_double(__m256i lanes, __m256i by, __m256i next) {
  return _mm256_clmulepi64_epi128(lanes, by, 0x00) ^ _mm256_clmulepi64_epi128(lanes, by, 0x11) ^
         next;
}

/// Folds a multiple of 128 bytes, and with `kCopies` also copies them to `copy`. The copy costs no
/// time, as the loop waits for memory anyway.
template <bool kCopies>
SHARDKEEP_DOUBLE_CLMUL std::uint32_t fold_all(Bytes bytes, std::byte* copy, std::uint32_t crc) {
  constexpr Pair kBy128 = fold_factors(128);
  const __m256i by = _mm256_broadcastsi128_si256(load_as<Lane>(kBy128.data()));
  const std::byte* data = bytes.data();
  __m256i a = two_lanes_at<kCopies>(0, data, copy) ^ _mm256_set_epi64x(0, 0, 0, ~crc);
  __m256i b = two_lanes_at<kCopies>(32, data, copy);
  __m256i c = two_lanes_at<kCopies>(64, data, copy);
  __m256i d = two_lanes_at<kCopies>(96, data, copy);
  for (std::size_t at = 128; at < bytes.size(); at += 128) {
    if constexpr (kCopies) {
      constexpr std::size_t kAhead = 2048;  // the processor's own prefetching stops at each page
      __builtin_prefetch(data + at + kAhead);
      __builtin_prefetch(data + at + kAhead + 64);
    }
    a = fold_double(a, by, two_lanes_at<kCopies>(at, data, copy));
    b = fold_double(b, by, two_lanes_at<kCopies>(at + 32, data, copy));
    c = fold_double(c, by, two_lanes_at<kCopies>(at + 64, data, copy));
    d = fold_double(d, by, two_lanes_at<kCopies>(at + 96, data, copy));
  }
  std::array<std::byte, 128> last{};
  auto* out = reinterpret_cast<__m256i*>(last.data());
  _mm256_storeu_si256(out, a);
  _mm256_storeu_si256(out + 1, b);
  _mm256_storeu_si256(out + 2, c);
  _mm256_storeu_si256(out + 3, d);
  _mm256_zeroupper();  // the narrow kernel runs legacy SSE instructions
  return crc_clmul(last, ~0U);
}

std::uint32_t crc_double_clmul(Bytes data, std::uint32_t crc) {
  if (data.size() < 512) return crc_clmul(data, crc);
  const std::size_t most = data.size() - (data.size() % 128);
  return crc_clmul(data.subspan(most), fold_all<false>(data.first(most), nullptr, crc));
}

std::uint32_t copy_double_clmul(MutableBytes target, const std::byte* source, std::uint32_t crc) {
  if (target.size() < 512) return copy_then<crc_clmul>(target, source, crc);
  const std::size_t most = target.size() - (target.size() % 128);
  crc = fold_all<true>({source, most}, target.data(), crc);
  return copy_then<crc_clmul>(target.subspan(most), source + most, crc);
}

#define SHARDKEEP_WIDE_CLMUL __attribute__((target("avx512f,vpclmulqdq")))

SHARDKEEP_WIDE_CLMUL __m512i fold_wide(__m512i lanes, __m512i by, const std::byte* next) {
  constexpr int kXorOfThree = 0x96;
  return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(lanes, by, 0x00),
                                   _mm512_clmulepi64_epi128(lanes, by, 0x11),
                                   _mm512_loadu_si512(next), kXorOfThree);
}

/// Folds sixteen lanes side by side, in four AVX-512 registers.
SHARDKEEP_WIDE_CLMUL std::uint32_t crc_wide_clmul(Bytes data, std::uint32_t crc) {
  if (data.size() < 1024) return crc_clmul(data, crc);
  constexpr Pair kBy256 = fold_factors(256);
  constexpr auto kLow = static_cast<long long>(kBy256[0]);
  constexpr auto kHigh = static_cast<long long>(kBy256[1]);
  const __m512i by = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
  __m512i a = _mm512_loadu_si512(data.data()) ^ _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, ~crc);
  __m512i b = _mm512_loadu_si512(&data[64]);
  __m512i c = _mm512_loadu_si512(&data[128]);
  __m512i d = _mm512_loadu_si512(&data[192]);
  for (data = data.subspan(256); data.size() >= 256; data = data.subspan(256)) {
    a = fold_wide(a, by, data.data());
    b = fold_wide(b, by, &data[64]);
    c = fold_wide(c, by, &data[128]);
    d = fold_wide(d, by, &data[192]);
  }
  std::array<std::byte, 256> last{};
  _mm512_storeu_si512(last.data(), a);
  _mm512_storeu_si512(&last[64], b);
  _mm512_storeu_si512(&last[128], c);
  _mm512_storeu_si512(&last[192], d);
  _mm256_zeroupper();  // the narrow kernel runs legacy SSE instructions
  return crc_clmul(data, crc_clmul(last, ~0U));
}
#endif

std::vector<CrcKernel> detect_kernels() {
  std::vector<CrcKernel> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("pclmul")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
      kernels.push_back({.name = "vpclmulqdq", .run = crc_wide_clmul, .copy = copy_double_clmul});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
      kernels.push_back(
          {.name = "vpclmulqdq-256", .run = crc_double_clmul, .copy = copy_double_clmul});
    }
    kernels.push_back({.name = "pclmulqdq", .run = crc_clmul, .copy = copy_then<crc_clmul>});
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_PMULL) != 0)
    kernels.push_back({.name = "pmull", .run = crc_clmul, .copy = copy_then<crc_clmul>});
#endif
  kernels.push_back({.name = "portable", .run = crc_portable, .copy = copy_then<crc_portable>});
  return kernels;
}

}  // namespace

const std::vector<CrcKernel>& crc_kernels() {
  static const std::vector<CrcKernel> kernels = detect_kernels();
  return kernels;
}

std::uint32_t crc32(Bytes data, std::uint32_t crc) { return crc_kernels().front().run(data, crc); }

std::uint32_t copy_with_crc32(MutableBytes target, const std::byte* source, std::uint32_t crc) {
  return crc_kernels().front().copy(target, source, crc);
}

std::uint32_t crc32_combine(std::uint32_t first, std::uint32_t second, std::int64_t second_length) {
  if (first == 0) return second;
  return multiply(first, x_to_the(8 * static_cast<std::uint64_t>(second_length))) ^ second;
}

}  // namespace shardkeep
