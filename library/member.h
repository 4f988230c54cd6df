// What lies behind a Rank.
#pragma once

#include <memory>

#include "communication/group.h"
#include "save/plan/plan_cache.h"
#include "shardkeep/rank.h"

namespace shardkeep {

/// The state that all copies of a Rank share.
struct Rank::Member {
  explicit Member(std::unique_ptr<Group> ranks) : group(std::move(ranks)) {}

  std::unique_ptr<Group> group;
  /// The plans of this rank's earlier saves, which a save of the same layout reuses.
  std::shared_ptr<PlanCache> plans = std::make_shared<PlanCache>();
};

}  // namespace shardkeep
