// Reads data files to their last byte, and finds all that is wrong with them, not just the first.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "load/checkpoint.h"
#include "tools/context.h"

namespace shardkeep {

struct Flaw {
  int file = 0;
  std::string what;
  /// kNone if no data is affected.
  int array = kNone;
  /// Around the elements that are.
  Box where = {};
};

struct FileCheck {
  std::vector<Flaw> flaws;
  std::int64_t checked_bytes = 0;
  /// Read, but without a checksum to hold them against.
  std::int64_t unchecked_bytes = 0;
};

/// For each file, its pieces in order.
std::vector<std::vector<PieceId>> pieces_by_file(const Manifest& manifest);

/// Those `files` of the manifest as `store` has them. `pieces` is pieces_by_file(manifest).
FileCheck check_files(const ToolContext& context, Store& store, const Manifest& manifest,
                      const std::vector<std::vector<PieceId>>& pieces,
                      const std::vector<int>& files);

}  // namespace shardkeep
