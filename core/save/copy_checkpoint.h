// Copies a committed checkpoint's files, as they are, between two places and with all ranks.
//
// Each file is read by a rank that has it, so no data passes between ranks, and is checked against
// its writer's checksum on the way. The manifest must have those: see Manifest::has_file_crcs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "save/save.h"
#include "transfer/file_locations.h"

namespace shardkeep {

/// A committed checkpoint, as all ranks see it.
struct LocatedCheckpoint {
  Store* store;
  Manifest manifest;
  FileLocations locations;
  /// Whether this rank leads its directory.
  bool is_leader;

  /// Collective. Finds save `id` in `store`, which must outlive the result. Throws
  /// ErrorCode::FileLost if no host has its manifest.
  static LocatedCheckpoint find(Session& session, Store& store, const std::string& id);

  /// The numbers of the files that no rank has.
  [[nodiscard]] std::vector<int> lost_files() const;
};

struct CopyOptions {
  /// Bytes of host memory for buffers.
  std::int64_t memory = limits::kDefaultMemory;
  /// Which host's copy of a file to read, where there are several. See FileLocations::source().
  int attempt = 0;
};

/// Collective. Copies the checkpoint to `target`, and commits it there as a save does. The copy has
/// an id of its own, since an attempt that fails and the next one must not use the same names. Its
/// label keeps the original's id, and with that the step's place in its run.
SaveResult copy_checkpoint(Session& session, const LocatedCheckpoint& source, Store& target,
                           const StepStamp& stamp, const CopyOptions& options);

/// Collective. Gives `original` back the files that it has lost, from a `copy` of it.
void copy_back_lost_files(Session& session, const LocatedCheckpoint& original,
                          const LocatedCheckpoint& copy, std::int64_t memory);

/// Collective. Reads every data file on every host, and deletes those that are damaged. Returns
/// their paths.
std::vector<std::string> remove_damaged_files(Session& session,
                                              const LocatedCheckpoint& checkpoint);

}  // namespace shardkeep
