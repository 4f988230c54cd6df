// A 128-bit hash of every byte, which decides whether two things are the same. (CRC-32 only finds
// damage: among 16,384 different values, two share a CRC 3% of the time.)
//
// It has two levels, so that an accelerator can do nearly all the work with one matrix product:
//
// 1. The data is cut into blocks, the last padded with zeros, and read as signed 16-bit words. A
//    block has eight "block sums": dot products, modulo 2^32, with random signed 16-bit weights.
//    This is multilinear hashing, with Toeplitz keys. Two different blocks agree in one sum for at
//    most one value of a weight, and so in all eight with a chance of at most 2^-128.
// 2. All block sums and the length are the coefficients of a polynomial, which is evaluated at a
//    random point modulo the prime 2^127 - 1. Different sums of n blocks give one value with a
//    chance of about n * 2^-125.
//
// The key is fixed, so these bounds hold for any data that was not made from knowledge of it.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/bytes.h"

namespace shardkeep {

inline constexpr std::int64_t kFingerprintBlockBytes = 16 * limits::kKiB;

/// What the first level makes of one block.
using BlockSums = std::array<std::uint32_t, 8>;

/// The length and the hash of some bytes. Equal fingerprints are taken to mean equal bytes.
struct Fingerprint {
  /// The length of the data.
  std::int64_t bytes = 0;
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  static Fingerprint of(Bytes data);
  /// The second level alone, from the sums of all blocks of so many bytes.
  static Fingerprint of_sums(std::span<const BlockSums> sums, std::int64_t bytes);

  /// The hash as 32 hexadecimal digits.
  [[nodiscard]] std::string hex() const { return to_hex(high, 16) + to_hex(low, 16); }
  /// Parses what hex() gives, and leaves `bytes` at 0. Returns nothing for any other text.
  static std::optional<Fingerprint> from_hex(std::string_view text);

  auto operator<=>(const Fingerprint&) const = default;
  static auto fields(auto& self) { return std::tie(self.bytes, self.low, self.high); }
};

/// How many blocks so many bytes take.
constexpr std::int64_t count_blocks(std::int64_t bytes) {
  return ceil_div(bytes, kFingerprintBlockBytes);
}

/// The first level: fills `sums`, which has room for count_blocks(data.size()).
void sum_blocks(Bytes data, std::span<BlockSums> sums);

/// One implementation of the first level, for a single block.
using BlockSumKernel = BlockSums (*)(Bytes block);
/// The kernels that this processor can run. sum_blocks() uses the first; the last is portable.
const std::vector<BlockSumKernel>& block_sum_kernels();

/// The first level's weights, for a device to compute the same sums. It is a row-major matrix, with
/// a row for each word of a block and a column for each sum.
std::vector<std::int16_t> block_sum_weights();

}  // namespace shardkeep
