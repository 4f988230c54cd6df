// Both levels of the fingerprint that base/fingerprint.h defines. The first has vector kernels.
#include "base/fingerprint.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardkeep {
namespace {

constexpr std::size_t kBlockWords = kFingerprintBlockBytes / sizeof(std::int16_t);
constexpr std::size_t kSums = std::tuple_size_v<BlockSums>;
/// Each sum's weights are those of the sum before, moved on by one cache line. So all of them fit
/// the processor's first cache together.
constexpr std::size_t kWeightShift = 32;

/// The element at `position` of the SplitMix64 sequence, from which the fixed key is drawn.
constexpr std::uint64_t key_bits(std::uint64_t position) {
  std::uint64_t bits = (position + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

alignas(64) constexpr auto kWeights = [] {
  std::array<std::int16_t, kBlockWords + (kSums * kWeightShift)> weights{};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] = static_cast<std::int16_t>(key_bits(i + 2));
  }
  return weights;
}();

/// Adds to `sums` the terms of a block's words from byte `begin` on, which must be even.
void add_terms(Bytes block, std::size_t begin, BlockSums& sums) {
  const auto add_word = [&](std::size_t position, int word) {
#pragma GCC unroll 8
    for (std::size_t sum = 0; sum < kSums; ++sum) {
      sums[sum] += static_cast<std::uint32_t>(word * kWeights[position + (sum * kWeightShift)]);
    }
  };
  const std::size_t words = block.size() / 2;
  for (std::size_t i = begin / 2; i < words; ++i) add_word(i, load_as<std::int16_t>(&block[2 * i]));
  if (block.size() % 2 == 1) add_word(words, std::to_integer<int>(block.back()));
}

BlockSums sum_block_portable(Bytes block) {
  BlockSums sums{};
  add_terms(block, 0, sums);
  return sums;
}

#ifdef __x86_64__
constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kPrefetchDistance = 4096;  // the processor's own stops at each page

/// Adds up each vector of partial sums, and the terms of the bytes after the last cache line.
template <std::size_t kLanes>
BlockSums finish_block(Bytes block, const void* vectors) {
  const auto lanes = load_as<std::array<std::array<std::uint32_t, kLanes>, kSums>>(vectors);
  BlockSums sums{};
  for (std::size_t sum = 0; sum < kSums; ++sum) {
    sums[sum] = std::accumulate(lanes[sum].begin(), lanes[sum].end(), 0U);
  }
  add_terms(block, block.size() - (block.size() % kCacheLine), sums);
  return sums;
}

__attribute__((target("avx2"))) BlockSums sum_block_avx2(Bytes block) {
  __m256i partial[kSums]{};  // NOLINT(modernize-avoid-c-arrays): a template drops its alignment
  for (std::size_t at = 0; at < block.size() - (block.size() % kCacheLine); at += 32) {
    __builtin_prefetch(block.data() + at + kPrefetchDistance);
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&block[at]));
#pragma GCC unroll 8
    for (std::size_t sum = 0; sum < kSums; ++sum) {
      const auto* weights =
          reinterpret_cast<const __m256i*>(&kWeights[(at / 2) + (sum * kWeightShift)]);
      partial[sum] = _mm256_add_epi32(partial[sum], _mm256_madd_epi16(words, *weights));
    }
  }
  return finish_block<8>(block, partial);
}

__attribute__((target("avx512f,avx512vnni"))) BlockSums sum_block_vnni(Bytes block) {
  __m512i partial[kSums]{};  // NOLINT(modernize-avoid-c-arrays): as above
  // A window of weights slides through the registers, so that a step loads one vector of them.
  __m512i window[kSums];  // NOLINT(modernize-avoid-c-arrays): as above
  std::memcpy(window, kWeights.data(), sizeof window);
#pragma GCC unroll 8
  for (std::size_t at = 0; at + kCacheLine <= block.size(); at += kCacheLine) {
    __builtin_prefetch(block.data() + at + kPrefetchDistance);
    const __m512i words = _mm512_loadu_si512(&block[at]);
#pragma GCC unroll 8
    for (std::size_t sum = 0; sum < kSums; ++sum) {
      partial[sum] = _mm512_dpwssd_epi32(partial[sum], words, window[sum]);
      window[sum] = sum + 1 < kSums
                        ? window[sum + 1]
                        : _mm512_load_si512(&kWeights[(at / 2) + (kSums * kWeightShift)]);
    }
  }
  return finish_block<16>(block, partial);
}
#endif

std::vector<BlockSumKernel> detect_block_sum_kernels() {
  std::vector<BlockSumKernel> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vnni")) kernels.push_back(sum_block_vnni);
  if (__builtin_cpu_supports("avx2")) kernels.push_back(sum_block_avx2);
#endif
  kernels.push_back(sum_block_portable);
  return kernels;
}

__extension__ using Uint128 = unsigned __int128;
constexpr Uint128 kMersennePrime = ~Uint128{0} >> 1U;
/// The point at which the second level's polynomial is evaluated.
constexpr Uint128 kPoint = ((Uint128{key_bits(0)} << 64U) | key_bits(1)) % kMersennePrime;

Uint128 modulo_prime(Uint128 number) {
  number = (number & kMersennePrime) + (number >> 127U);
  return number >= kMersennePrime ? number - kMersennePrime : number;
}

/// One step of Horner's rule: (value + coefficient) * kPoint, modulo the prime.
Uint128 absorb(Uint128 value, std::uint64_t coefficient) {
  const auto low_half = [](Uint128 number) { return Uint128{static_cast<std::uint64_t>(number)}; };
  value = modulo_prime(value + coefficient);
  const Uint128 middle = (low_half(value) * (kPoint >> 64U)) + ((value >> 64U) * low_half(kPoint));
  const Uint128 low = (low_half(value) * low_half(kPoint)) + (middle << 64U);
  const Uint128 carry = low < (middle << 64U) ? 1 : 0;
  const Uint128 high = ((value >> 64U) * (kPoint >> 64U)) + (middle >> 64U) + carry;
  return modulo_prime(modulo_prime(low) + (2 * high));  // 2^128 is 2, modulo the prime
}

}  // namespace

const std::vector<BlockSumKernel>& block_sum_kernels() {
  static const std::vector<BlockSumKernel> kernels = detect_block_sum_kernels();
  return kernels;
}

void sum_blocks(Bytes data, std::span<BlockSums> sums) {
  const BlockSumKernel sum_block = block_sum_kernels().front();
  for (BlockSums& one : sums) {
    const std::size_t length = std::min<std::size_t>(data.size(), kFingerprintBlockBytes);
    one = sum_block(data.first(length));
    data = data.subspan(length);
  }
}

Fingerprint Fingerprint::of(Bytes data) {
  std::vector<BlockSums> sums(count_blocks(std::ssize(data)));
  sum_blocks(data, sums);
  return of_sums(sums, std::ssize(data));
}

std::optional<Fingerprint> Fingerprint::from_hex(std::string_view text) {
  constexpr std::size_t kHalf = 16;
  if (text.size() != 2 * kHalf) return std::nullopt;
  Fingerprint parsed;
  std::from_chars(text.begin(), text.begin() + kHalf, parsed.high, 16);
  std::from_chars(text.begin() + kHalf, text.end(), parsed.low, 16);
  return parsed.hex() == text ? std::optional(parsed) : std::nullopt;
}

Fingerprint Fingerprint::of_sums(std::span<const BlockSums> sums, std::int64_t bytes) {
  Uint128 value = absorb(0, bytes);
  for (const BlockSums& block : sums) {
    for (std::size_t i = 0; i < kSums; i += 2) {
      value = absorb(value, load_as<std::uint64_t>(&block[i]));
    }
  }
  return {.bytes = bytes,
          .low = static_cast<std::uint64_t>(value),
          .high = static_cast<std::uint64_t>(value >> 64U)};
}

std::vector<std::int16_t> block_sum_weights() {
  std::vector<std::int16_t> matrix;
  matrix.reserve(kBlockWords * kSums);
  for (std::size_t word = 0; word < kBlockWords; ++word) {
    for (std::size_t sum = 0; sum < kSums; ++sum) {
      matrix.push_back(kWeights[word + (sum * kWeightShift)]);
    }
  }
  return matrix;
}

}  // namespace shardkeep
