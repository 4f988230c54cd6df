// Takes the fingerprints of a state's shards, on their device or in host memory.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "base/poll.h"
#include "save/plan/description.h"
#include "save/write_tasks.h"
#include "state/staging.h"

namespace shardkeep {

/// Borrows a state and its stager, which must outlive it. Nothing here is collective.
class Fingerprinter {
 public:
  /// Arrays that their device cannot hash are staged, within `staging`.
  Fingerprinter(const State& state, Stager* stager, const StagingBudget& staging, Poll poll)
      : state_(&state), stager_(stager), staging_(staging), poll_(std::move(poll)) {}

  /// Returns fingerprints for all shards of these arrays, and for no others. Tied arrays are read
  /// only once.
  [[nodiscard]] Fingerprints take(const std::vector<int>& arrays) const;

 private:
  /// Has the stager compute the block sums, so that only those cross to the host.
  void take_on_device(const std::vector<int>& arrays, Fingerprints& out) const;
  /// Computes the block sums on all threads, staging the arrays that lie on a device.
  void take_on_host(const std::vector<int>& arrays, Fingerprints& out) const;

  const State* state_;
  Stager* stager_;
  StagingBudget staging_;
  Poll poll_;
};

/// The fingerprint of each piece that `tasks` write, as it would be stored. Slices on a device are
/// staged for it.
std::map<PieceId, Fingerprint> fingerprint_pieces(const Manifest& manifest, WriteTasks& tasks,
                                                  Stager* stager, const Poll& poll);

}  // namespace shardkeep
