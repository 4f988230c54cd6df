// The CRC-32 of zip and zlib. It runs at memory speed on processors with carry-less multiplication.
//
// The project has its own because the fast libraries (ISA-L, libdeflate) cannot be had in linkable
// form from the Python package index, which is all that `pip install .` may use.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace shardkeep {

/// Continues `crc` (0 to start) over `data`.
std::uint32_t crc32(Bytes data, std::uint32_t crc = 0);

/// Fills `target` from `source`, and continues `crc` over what `target` then holds.
std::uint32_t copy_with_crc32(MutableBytes target, const std::byte* source, std::uint32_t crc);

/// The CRC of two byte strings joined, from the CRC of each.
std::uint32_t crc32_combine(std::uint32_t first, std::uint32_t second, std::int64_t second_length);

/// One implementation of crc32() and copy_with_crc32().
struct CrcKernel {
  std::string_view name;
  std::uint32_t (*run)(Bytes data, std::uint32_t crc);
  std::uint32_t (*copy)(MutableBytes target, const std::byte* source, std::uint32_t crc);
};

/// The kernels that this processor can run. crc32() uses the first; the last is portable.
const std::vector<CrcKernel>& crc_kernels();

}  // namespace shardkeep
