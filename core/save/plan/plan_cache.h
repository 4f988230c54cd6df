// Plans of earlier saves. From one save to the next, a job's values change and little else, so most
// saves can skip the merge and need not send the manifest to every rank.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "save/plan/merge.h"

namespace shardkeep {

/// What all ranks are told of a plan, besides its manifest.
struct PlanDetails {
  std::vector<std::string> warnings = {};
  std::vector<LocalReplica> local_replicas = {};
  /// True if the plan holds only once a ReplicaComparison has found no difference.
  bool has_uncompared_replicas = false;

  static auto fields(auto& self) {
    return std::tie(self.warnings, self.local_replicas, self.has_uncompared_replicas);
  }
};

/// A plan as a rank keeps it. Only rank 0 fills in the last two fields.
struct CachedPlan {
  /// A random number that names the plan, the same on all ranks that have it.
  std::uint64_t token = 0;
  Manifest manifest;
  PlanDetails details;
  /// The parts of its request that this rank had to send. See Session::gather_deduplicated().
  std::vector<int> own_parts = {};
  /// All that the plan depends on. The plan fits any save with an equal key.
  std::string cache_key;
  std::vector<ValueSource> value_sources;
};

/// Encodes all that merge_states() takes from `gathered`, apart from the sizes of values. Of the
/// fingerprints, that is only which of them are equal.
std::string cache_key_of(const GatheredState& gathered);

/// Sizes, each with how many values in a row have it. Every rank gets such a list, and a PerRank
/// has a value for every rank.
using SizeRuns = std::vector<std::pair<std::int64_t, int>>;

/// Returns the size that each value of a cached plan has in `gathered`, whose key must be the
/// plan's.
SizeRuns value_sizes(const std::vector<ValueSource>& sources, const GatheredState& gathered);

/// Gives the values in a copy of a cached manifest the sizes from value_sizes().
void resize_values(Manifest& manifest, const SizeRuns& runs);

/// The limits::kCachedPlans plans that were used last (an LRU cache). Any thread may call it.
class PlanCache {
 public:
  using Plans = std::vector<std::shared_ptr<const CachedPlan>>;

  /// Returns the plans, the most recently used first.
  Plans all();
  /// Moves a plan to the front, or adds it there and drops the oldest.
  void use(const std::shared_ptr<const CachedPlan>& plan);

 private:
  std::mutex mutex_;
  Plans plans_;
};

}  // namespace shardkeep
