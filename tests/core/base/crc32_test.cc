// Every CRC-32 kernel against zlib.
#include "base/crc32.h"

#include <gtest/gtest.h>
#include <zlib.h>

namespace shardkeep {
namespace {

std::string noise(std::size_t size) {
  std::string text(size, '\0');
  std::uint32_t state = 1;
  for (char& c : text) c = static_cast<char>((state = (state * 1664525U) + 1013904223U) >> 24U);
  return text;
}

std::uint32_t zlib_crc(Bytes data, std::uint32_t crc) {
  return ::crc32(crc, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

TEST(Crc32, EveryKernelAgreesWithZlibAtEveryLengthAndAlignment) {
  const std::string text = noise(70'000);
  ASSERT_EQ(crc_kernels().back().name, "portable");
  for (const CrcKernel& kernel : crc_kernels()) {
    EXPECT_EQ(kernel.run(bytes_of("123456789"), 0), 0xCBF43926U) << kernel.name;
    for (std::size_t size = 0; size < 69'000; size += size < 2100 ? 1 : 4099) {
      const Bytes data = bytes_of(text).subspan(size % 67, size);
      const auto seed = static_cast<std::uint32_t>(size * 2654435761U);
      ASSERT_EQ(kernel.run(data, seed), zlib_crc(data, seed)) << kernel.name << " " << size;
      std::string copy(size + 2, '.');
      ASSERT_EQ(kernel.copy(mutable_bytes_of(copy).subspan(1, size), data.data(), seed),
                zlib_crc(data, seed));
      ASSERT_EQ(copy, "." + std::string(text_of(data)) + ".") << kernel.name << " " << size;
    }
  }
}

TEST(Crc32, PartsCombineIntoTheWhole) {
  const std::string text = noise(200'000);
  const Bytes all = bytes_of(text);
  for (const std::size_t cut : {0, 1, 63, 65'536, 199'999, 200'000}) {
    const Bytes rest = all.subspan(cut);
    EXPECT_EQ(crc32_combine(crc32(all.first(cut)), crc32(rest), std::ssize(rest)),
              zlib_crc(all, 0));
  }
}

}  // namespace
}  // namespace shardkeep
