#pragma once

#include <string>
#include <vector>

#include "format/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// Which ranks can open which data files.
class Availability {
 public:
  Availability() = default;
  /// `absent` has, for each leader, what find_absent_files() gave there.
  Availability(std::vector<int> leaders, std::vector<std::string> absent);

  /// Whether some rank lacks some file. The same on all ranks.
  [[nodiscard]] bool is_partial() const { return is_partial_; }

  /// The rank that reads the file for `rank`: itself if it can. kNone if the file is lost.
  [[nodiscard]] int source(int file, int writer, int rank) const;

 private:
  [[nodiscard]] bool has(int rank, int file) const;

  std::vector<int> leaders_;
  std::vector<std::string> absent_;
  bool is_partial_ = false;
};

/// A bit for each file that cannot be opened here; empty if there is none.
std::string find_absent_files(Store& store, const Manifest& manifest);

}  // namespace shardkeep
