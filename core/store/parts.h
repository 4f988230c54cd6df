// How a file is cut for a multipart upload.
#pragma once

#include <cstdint>

#include "store/store.h"

namespace shardkeep {

/// A file as `count` parts of `bytes` each. The parts are equal, so together they are up to `count`
/// - 1 bytes longer than the file. A file of one part is uploaded in a plain request.
struct Parts {
  std::int64_t count = 1;
  std::int64_t bytes = 0;
  /// How many parts are sent at once, while as many again are being filled.
  std::int64_t batch = 1;

  /// Parts that fit the plan's memory, unless the smallest that a cloud accepts need more.
  static Parts of(const FilePlan& plan);
};

}  // namespace shardkeep
