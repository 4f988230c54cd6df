// Plans of earlier saves. From one save to the next, a job's values change and little else.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "plan/merge.h"

namespace shardkeep {

struct CachedPlan {
  /// The same on all ranks that have this plan.
  std::uint64_t token = 0;
  Manifest manifest;
  std::vector<std::string> warnings;
  // Only on rank 0:
  std::string premises;
  std::vector<ValueSource> value_sources;
};

/// All that a merge takes from the holdings, apart from the sizes of values. Of the fingerprints,
/// that is which ones are equal.
std::string premises_of(const std::vector<Holdings>& holdings);

/// For each value of the manifest in turn, its size in these holdings.
Dims value_sizes(const std::vector<ValueSource>& sources, const std::vector<Holdings>& holdings);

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
