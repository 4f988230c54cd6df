// Where a piece lies in its file. Every format comes down to this, so there is one way to read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "geometry/box.h"
#include "geometry/dtype.h"

namespace shardkeep {

/// A range of bytes in a data file.
struct Extent {
  int file = 0;  // an index into Manifest::files
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// The CRC-32 of all these bytes, if the format has one. Only a read of all can check it.
  std::optional<std::uint32_t> crc = {};

  static auto fields(auto& self) { return std::tie(self.file, self.offset, self.bytes, self.crc); }
};

/// How the elements of a box lie within an extent.
struct Arrangement {
  const DType* dtype = nullptr;
  std::int64_t start = 0;  // the first element's offset in the extent, in bytes
  Dims strides = {};       // in bytes, and not negative
  /// torch conjugates and negates lazily, and saves such a view as it lies in memory. The reader
  /// has to apply these steps.
  bool is_conjugated = false;
  bool is_negated = false;
};

/// Where one piece lies, and in what form.
struct Placement {
  enum class Form : std::uint8_t {
    /// Plain elements, as `elements` describes them.
    Elements,
    /// The zip that torch.save makes of a value or a tensor subclass, which is read whole.
    Pickled,
    /// A tensor's item in a file of stock DCP, until open_item() has found which of those it is.
    Unopened,
  };

  Form form = Form::Elements;
  Extent extent = {};
  Arrangement elements = {};
  /// True if the extent is a zstd frame around an item of stock DCP. The extent then has to be read
  /// whole, and `elements` is known only after that.
  bool is_compressed = false;
  /// Above zero if the extent is a zstd stream of bare elements, as a zarr chunk is: the size that
  /// it decompresses to. `elements` then describes the decompressed bytes.
  std::int64_t decompressed_bytes = 0;
  /// The stored bytes themselves, if the format keeps them within its index. The extent is then
  /// empty, and only tells which file they came from.
  std::optional<std::string> inline_bytes = {};
  /// In a native file, the CRC-32 of each block of the extent. Borrowed from the FileIndex.
  const std::uint32_t* block_crcs = nullptr;

  /// For a pickled part of a torch.save file, in place of `extent`: the pickle of just that part,
  /// and the storages that it refers to, by key.
  std::string pickle = {};
  std::vector<std::pair<std::string, Extent>> storages = {};

  /// Whether the elements cannot be read by their offsets in a file. load/chunk_streams.h reads
  /// such a piece.
  [[nodiscard]] bool is_streamed() const { return decompressed_bytes > 0 || inline_bytes; }
};

}  // namespace shardkeep
