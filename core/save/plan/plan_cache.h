// Plans of earlier saves. From one save to the next, a job's values change and little else.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "save/plan/merge.h"

namespace shardkeep {

/// What all ranks are told of a plan, besides its manifest.
struct PlanFindings {
  std::vector<std::string> warnings;
  std::vector<LocalCopy> local_copies;
  /// If so, the plan holds only once a ReplicaComparison has found no difference.
  bool has_unproved_replicas = false;

  static auto fields(auto& self) {
    return std::tie(self.warnings, self.local_copies, self.has_unproved_replicas);
  }
};

struct CachedPlan {
  /// The same on all ranks that have this plan.
  std::uint64_t token = 0;
  Manifest manifest;
  // Only on rank 0:
  PlanFindings findings;
  std::string cache_key;
  std::vector<ValueSource> value_sources;
};

/// All that a merge takes from the census, apart from the sizes of values. Of the fingerprints,
/// that is which ones are equal.
std::string cache_key_of(const GatheredState& gathered);

/// For each value of the manifest in turn, its size in this census.
Dims value_sizes(const std::vector<ValueSource>& sources, const GatheredState& gathered);

void resize_values(Manifest& manifest, const Dims& sizes);

/// The last few that were used. Any thread may call it.
class PlanCache {
 public:
  using Plans = std::vector<std::shared_ptr<const CachedPlan>>;

  Plans all();
  void use(const std::shared_ptr<const CachedPlan>& plan);

 private:
  std::mutex mutex_;
  Plans plans_;
};

}  // namespace shardkeep
