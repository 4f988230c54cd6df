// Reads the metadata of a zarr array, in version 2 or 3. Such an array is a grid of chunks of one
// shape. Each is stored under a key of its own, in row-major order, and is usually compressed.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

#include "geometry/box.h"

namespace shardkeep {

/// How one array is stored.
struct ZarrArray {
  /// The dtype's name in shardkeep, or else as zarr has it.
  std::string dtype;
  Dims shape;
  /// A chunk at an edge of the array has this whole shape too.
  Dims chunk_shape;
  bool is_compressed = false;
  /// What follows the data of each chunk. Orbax stores a zarr3 chunk as a "shard" of just that
  /// chunk, which ends in an index of where in it the chunk lies.
  std::int64_t trailer_bytes = 0;
  /// A chunk's key is this, and then its position in the grid with `separator` between the numbers.
  std::string key_prefix = {};
  std::string separator = ".";

  /// Parses .zarray or zarr.json. Throws ErrorCode::Unsupported for what Orbax does not write by
  /// itself, such as another compressor.
  static ZarrArray parse(const std::string& metadata, bool is_zarr3);

  /// The number of chunks along each axis.
  [[nodiscard]] Dims grid() const;
  /// The position in the grid of the chunk with this number, in row-major order.
  [[nodiscard]] Dims position_of(std::int64_t chunk) const;
  /// The key of the chunk with this number, within the array's directory.
  [[nodiscard]] std::string key_of(std::int64_t chunk) const;
  /// The part of the array that the chunk with this number holds.
  [[nodiscard]] Box box_of(std::int64_t chunk) const;

  static auto fields(auto& self) {
    return std::tie(self.dtype, self.shape, self.chunk_shape, self.is_compressed,
                    self.trailer_bytes);
  }
};

}  // namespace shardkeep
