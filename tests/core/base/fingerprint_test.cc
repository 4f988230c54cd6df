// The fingerprint against its definition, and the changes that it must notice.
#include "base/fingerprint.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace shardkeep::test {
namespace {

std::vector<std::byte> seeded_noise(std::size_t size) {
  std::mt19937 random(static_cast<unsigned>(size));
  std::vector<std::byte> bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

/// The first level, straight from its definition.
BlockSums sums_by_definition(Bytes block) {
  static const std::vector<std::int16_t> weights = block_sum_weights();
  std::vector<std::int16_t> words(kFingerprintBlockBytes / 2);
  std::ranges::copy(block, reinterpret_cast<std::byte*>(words.data()));
  BlockSums sums{};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    sums[i % sums.size()] += static_cast<std::uint32_t>(words[i / sums.size()] * weights[i]);
  }
  return sums;
}

TEST(Fingerprint, EveryKernelFollowsTheDefinitionAtAnyLengthAndAlignment) {
  const std::vector<std::byte> data = seeded_noise(kFingerprintBlockBytes + 1);
  for (const std::size_t length : {0, 1, 2, 63, 64, 65, 127, 1000, 16'383, 16'384}) {
    for (const std::size_t start : {0, 1}) {
      const Bytes block = Bytes(data).subspan(start, length);
      for (const BlockSumKernel kernel : block_sum_kernels()) {
        EXPECT_EQ(kernel(block), sums_by_definition(block)) << length << " bytes from " << start;
      }
    }
  }
}

TEST(Fingerprint, AnyFlippedBitChangesIt) {
  std::vector<std::byte> data = seeded_noise(kFingerprintBlockBytes + 99);
  std::set<Fingerprint> seen{Fingerprint::of(data)};
  for (std::size_t at = 0; at < data.size(); at += 7) {
    const auto bit = static_cast<std::byte>(1U << (at % 8));
    data[at] ^= bit;
    ASSERT_TRUE(seen.insert(Fingerprint::of(data)).second) << "byte " << at;
    data[at] ^= bit;
  }
}

TEST(Fingerprint, TheOrderOfWordsAndBlocksCountsAndSoDoZerosAtTheEnd) {
  const std::vector<std::byte> data = seeded_noise(3 * kFingerprintBlockBytes);
  std::set<std::string> seen{Fingerprint::of(data).hex()};
  for (const std::ptrdiff_t length : {2, 64, 16'384}) {
    std::vector<std::byte> swapped = data;
    std::swap_ranges(swapped.begin(), swapped.begin() + length, swapped.begin() + length);
    EXPECT_TRUE(seen.insert(Fingerprint::of(swapped).hex()).second) << length;
  }
  for (const std::size_t zeros : {0, 1, 2, 16'384}) {
    EXPECT_TRUE(seen.insert(Fingerprint::of(std::vector<std::byte>(zeros)).hex()).second) << zeros;
  }
}

// Manifests record fingerprints, under "replaces".
TEST(Fingerprint, ItsValueNeverChanges) {
  EXPECT_EQ(Fingerprint::of(seeded_noise(40'001)).hex(), "2e792620998cbbaa30eca8b4c32a11cf");
}

}  // namespace
}  // namespace shardkeep::test
