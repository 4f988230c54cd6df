// Which ranks can open which data files. Each host may have saved to a directory of its own, and
// then has only some of them.
#pragma once

#include <string>
#include <vector>

#include "communication/session.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// Numbers of files, as ascending ranges [first, second).
using FileRanges = std::vector<std::pair<int, int>>;

/// A table of the data files that each rank can open. It is the same on all ranks.
class FileLocations {
 public:
  /// Every rank can open every file.
  FileLocations() = default;
  /// `leaders` has each rank's leader. `absent` has, at each leader's rank, the files that it
  /// cannot open. `copies` is the manifest's.
  FileLocations(std::vector<int> leaders, std::vector<FileRanges> absent, int copies);

  /// Collective. The leaders look for the files, and all ranks get the table. `data_names` is the
  /// listing of the manifest's data directory, if this rank has it already.
  static FileLocations agree(Session& session, Store& store, const Manifest& manifest,
                             const Leadership& leadership,
                             std::optional<std::vector<std::string>> data_names = {});

  /// Each rank's leader. It may be empty unless needs_peers().
  [[nodiscard]] const std::vector<int>& leaders() const { return leaders_; }
  /// Whether some rank lacks some file.
  [[nodiscard]] bool is_partial() const { return is_partial_; }
  /// Whether another host may have a good copy of what is damaged on one.
  [[nodiscard]] bool has_spares() const { return has_spares_; }
  /// Whether a rank may have to read through another, which makes every read collective.
  [[nodiscard]] bool needs_peers() const { return is_partial_ || has_spares_; }

  /// Whether `rank` can open the file.
  [[nodiscard]] bool has(int rank, int file) const;
  /// Whether no rank can open the file.
  [[nodiscard]] bool is_lost(int file) const;

  /// The rank that is to read the file for `rank`, or kNone if none can. The first attempt gives
  /// `rank` itself if it has the file, and each further one gives a rank on another host. `writer`
  /// is the rank that saved the file.
  [[nodiscard]] int source(int file, int writer, int rank, int attempt = 0) const;

 private:
  std::vector<int> leaders_;
  std::vector<FileRanges> absent_;
  bool is_partial_ = false;
  bool has_spares_ = false;
};

/// The data files that this rank cannot open. `data_names` is as for FileLocations::agree.
FileRanges find_absent_files(Store& store, const Manifest& manifest,
                             std::optional<std::vector<std::string>> data_names);

}  // namespace shardkeep
