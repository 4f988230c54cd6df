// How a file is cut for an upload.
#pragma once

#include <cstdint>

#include "store/store.h"

namespace shardkeep {

struct Parts {
  /// Equal in size, so together up to `count` - 1 bytes more than the file. One is a plain request.
  std::int64_t count = 1;
  std::int64_t bytes = 0;
  /// So many are sent at once, while as many are being filled.
  std::int64_t batch = 1;

  /// Within the plan's memory, unless the smallest parts that a store takes need more.
  static Parts of(const FilePlan& plan);
};

}  // namespace shardkeep
