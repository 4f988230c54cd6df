// The first step of a load: the ranks agree on one checkpoint, and learn who can open its files.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "format/manifest.h"
#include "group/session.h"
#include "store/store.h"

namespace shardkeep {

/// Which ranks can open which data files.
class Availability {
 public:
  Availability() = default;
  /// `absent` has, for each leader, a flag for each file; or nothing if that leader has them all.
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

struct Survey {
  /// Nothing if the directory holds only a stock DCP checkpoint.
  std::optional<Manifest> manifest;
  /// Whether there is a stock checkpoint that the manifest, if any, did not replace.
  bool has_stock = false;
  Availability availability;
};

/// Collective. Throws if there is no checkpoint, or the last one committed cannot be read.
Survey survey(Session& session, Store& store);

}  // namespace shardkeep
