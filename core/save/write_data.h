// Writes one rank's data files, and takes them back after a failure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"
#include "save/write_tasks.h"
#include "store/store.h"

namespace shardkeep {

/// What one rank has to write, and with what.
struct WriteJob {
  Store* store;
  const Manifest* manifest;
  /// All of the rank's writes.
  const WriteTasks* tasks;
  /// Null if nothing has to be staged.
  Stager* stager;
  /// Whether the tasks read a snapshot, and not the caller's tensors.
  bool has_snapshot;
  /// The memory that the store's buffers may take, and how many files share it at a time.
  std::int64_t store_bytes;
  int files_at_once;
};

/// Writes these of this rank's data files durably, each on a thread of its own, while the calling
/// thread stages the next batch. The call is not collective, but it throws as soon as any rank has
/// failed.
std::vector<WrittenFile> write_data(Session& session, const WriteJob& job,
                                    const std::vector<int>& files);

/// Returns the numbers of the data files that `rank` writes.
std::vector<int> files_of(const Manifest& manifest, int rank);

/// Deletes these data files of save `id`, and their directory if that leaves it empty.
void discard_data(Store& store, const std::string& id, const std::vector<int>& files);

}  // namespace shardkeep
