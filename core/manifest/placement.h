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

/// A run of bytes in a data file.
struct Extent {
  int file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  /// Of all these bytes together, so it can be checked only if all are read.
  std::optional<std::uint32_t> crc = {};

  static auto fields(auto& self) { return std::tie(self.file, self.offset, self.bytes, self.crc); }
};

/// How the elements of a box lie within an extent.
struct Arrangement {
  const DType* dtype = nullptr;
  std::int64_t start = 0;  // the first element
  Dims strides = {};       // in bytes, and not negative
  /// torch stores such views as they lie in memory, with these steps still to be taken.
  bool is_conjugated = false;
  bool is_negated = false;
};

struct Placement {
  enum class Form : std::uint8_t {
    Elements,
    /// What torch.save makes of a value or of a tensor subclass. It can only be read whole.
    Pickled,
    /// A stock DCP item of a tensor, which has not been looked into. It becomes one of the others.
    Unopened,
  };

  Form form = Form::Elements;
  Extent extent;
  Arrangement elements = {};
  /// If so, the extent has to be read whole, and `elements` is known only then.
  bool is_compressed = false;
  /// In shardkeep's own files: one for each block of the extent.
  const std::uint32_t* block_crcs = nullptr;

  /// For a pickled part of a torch.save file, in place of `extent`: the pickle of just that part,
  /// and the storages that it refers to, by key.
  std::string pickle = {};
  std::vector<std::pair<std::string, Extent>> storages = {};
};

}  // namespace shardkeep
