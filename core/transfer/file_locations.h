#pragma once

#include <string>
#include <vector>

#include "communication/session.h"
#include "directory/contents.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// Numbers of files, as ascending ranges [first, second).
using FileRanges = std::vector<std::pair<int, int>>;

/// Which ranks can open which data files.
class FileLocations {
 public:
  /// All ranks can open all.
  FileLocations() = default;
  /// `absent` has, for each leader, the files that it cannot open.
  FileLocations(std::vector<int> leaders, std::vector<FileRanges> absent, int copies);

  /// Collective. `data_names` are those in the manifest's data directory, if this rank has listed
  /// it already.
  static FileLocations agree(Session& session, Store& store, const Manifest& manifest,
                             const Leadership& leadership,
                             std::optional<std::vector<std::string>> data_names = {});

  /// Each rank's, if needs_peers().
  [[nodiscard]] const std::vector<int>& leaders() const { return leaders_; }
  /// Whether some rank lacks some file. This and the next two are the same on all ranks.
  [[nodiscard]] bool is_partial() const { return is_partial_; }
  /// Whether another host may have a good copy of what is damaged on one.
  [[nodiscard]] bool has_spares() const { return has_spares_; }
  [[nodiscard]] bool needs_peers() const { return is_partial_ || has_spares_; }

  [[nodiscard]] bool has(int rank, int file) const;

  /// The rank that reads the file for `rank`: itself if it can. Each further `attempt` gives one
  /// on another host. kNone if there is none.
  [[nodiscard]] int source(int file, int writer, int rank, int attempt = 0) const;

 private:
  std::vector<int> leaders_;
  std::vector<FileRanges> absent_;
  bool is_partial_ = false;
  bool has_spares_ = false;
};

/// `data_names` as for FileLocations::agree.
FileRanges find_absent_files(Store& store, const Manifest& manifest,
                             std::optional<std::vector<std::string>> data_names);

}  // namespace shardkeep
