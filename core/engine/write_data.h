#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "engine/replicas.h"
#include "engine/staging.h"
#include "format/data_file.h"
#include "store/store.h"

namespace shardkeep {

struct WriteReport {
  std::vector<WrittenFile> files;
  std::vector<Replica> replicas;

  static auto fields(auto& self) { return std::tie(self.files, self.replicas); }
};

struct WriteOptions {
  int rank = 0;
  bool compare_in_full = false;
  std::int64_t wave_bytes = 0;
  /// For all files on their way to a remote store.
  std::int64_t upload_bytes = 0;
};

/// Writes this rank's data files durably, a thread for each, and fingerprints the replicas that
/// `compared` (Holdings::fingerprints) does not cover. Stages only arrays needed for either.
WriteReport write_data(Store& store, const Manifest& manifest, const State& state, Stager* stager,
                       const std::vector<std::optional<Fingerprint>>& compared,
                       const WriteOptions& options, const Poll& poll);

/// Deletes whatever write_data() may have created.
void discard_data(Store& store, const Manifest& manifest, int rank);

}  // namespace shardkeep
