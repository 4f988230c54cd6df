// Reads data files to their last byte, and finds all that is wrong with them. A load, in contrast,
// reads only what it needs and stops at the first damage.
#pragma once

#include <string>
#include <vector>

#include "load/checkpoint.h"
#include "tools/context.h"

namespace shardkeep {

/// One damaged part of a data file.
struct Flaw {
  int file = 0;
  std::string what;
  /// The array whose data is affected, or kNone if the damage lies outside all data.
  int array = kNone;
  /// A box around the affected elements.
  Box where = {};
};

/// What check_files() has found.
struct FileCheck {
  std::vector<Flaw> flaws;
  std::int64_t checked_bytes = 0;
  /// Bytes that were read, but have no checksum to compare with.
  std::int64_t unchecked_bytes = 0;
};

/// For each file of the manifest, the pieces that it holds, in order.
std::vector<std::vector<PieceId>> pieces_by_file(const Manifest& manifest);

/// The numbers of the manifest's files that `store` has.
std::vector<int> files_present(Store& store, const Manifest& manifest);

/// Checks these `files` of the manifest, all of which `store` must have. `pieces` is
/// pieces_by_file(manifest). Damage and failed reads are returned as flaws. Other failures, such as
/// a timeout or a file that has vanished, are thrown.
FileCheck check_files(const ToolContext& context, Store& store, const Manifest& manifest,
                      const std::vector<std::vector<PieceId>>& pieces,
                      const std::vector<int>& files);

}  // namespace shardkeep
