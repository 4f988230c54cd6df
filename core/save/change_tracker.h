// Learns from a manager's saves which tensors do not change, so that later plans can make those
// stable (plan/stable_arrays.h).
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"
#include "save/plan/stable_arrays.h"

namespace shardkeep {

/// Compares the checksums of each save's pieces with those of the save before. The writer takes
/// them anyway, so a state in which everything changes pays nothing for this. They are too weak to
/// prove two pieces equal, and serve only to choose a tensor's file.
class ChangeTracker {
 public:
  explicit ChangeTracker(std::int64_t least_bytes) : stability_{.least_bytes = least_bytes} {}

  /// What the next plan should go by. Only rank 0's counts. Any thread may call it.
  [[nodiscard]] Stability stability() const;

  /// Collective, in one round unless all tensors are small. `written` are this rank's files.
  void observe(Session& session, const Manifest& manifest, const std::vector<WrittenFile>& written);

 private:
  /// What ranks have seen of the tracked arrays, as two bit sets in the order of those. An array is
  /// in neither if its pieces are new to their writers.
  struct Comparison {
    std::string changed;
    std::string unchanged;

    static auto fields(auto& self) { return std::tie(self.changed, self.unchanged); }
  };

  Comparison compare(const std::vector<TrackedArray>& tracked,
                     const std::vector<WrittenFile>& written);
  void decide(const Manifest& manifest, const std::vector<TrackedArray>& tracked,
              const std::vector<Comparison>& by_rank);

  /// The checksum of each piece that this rank last stored, by its tensor's name and its number.
  std::map<std::pair<std::string, int>, std::uint32_t> crcs_;
  /// On rank 0, for each tensor that is not stable: in how many saves in a row it was unchanged.
  std::map<std::string, std::int64_t> streaks_;

  mutable std::mutex mutex_;  // for `stability_.observed`
  Stability stability_;
};

}  // namespace shardkeep
