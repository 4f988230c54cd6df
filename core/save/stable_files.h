// Stores one rank's stable files: those that an earlier step has are reused, and the rest written.
#pragma once

#include <vector>

#include "save/file_reuse.h"
#include "save/write_data.h"

namespace shardkeep {

/// Stores the data files with these numbers durably, and returns them with their fingerprints.
/// Not collective.
std::vector<WrittenFile> store_stable_files(Session& session, const WriteJob& job,
                                            const std::vector<int>& files, FileReuse& reuse);

}  // namespace shardkeep
