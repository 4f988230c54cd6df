#pragma once

#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"
#include "save/write_tasks.h"
#include "store/store.h"

namespace shardkeep {

/// Runs the agenda, and writes this rank's data files durably, a thread for each. `store_bytes`
/// is the memory for all of them on their way through the store.
std::vector<WrittenFile> write_data(Session& session, Store& store, const Manifest& manifest,
                                    WriteTasks& write_tasks, Stager* stager,
                                    std::int64_t store_bytes);

/// The numbers of the data files that `rank` writes.
std::vector<int> files_of(const Manifest& manifest, int rank);

/// Deletes these data files, and their directory if that leaves it empty.
void discard_data(Store& store, const std::string& id, const std::vector<int>& files);

}  // namespace shardkeep
