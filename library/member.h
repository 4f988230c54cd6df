#pragma once

#include <memory>

#include "communication/group.h"
#include "save/plan/plan_cache.h"
#include "shardkeep/rank.h"

namespace shardkeep {

struct Rank::Member {
  explicit Member(std::unique_ptr<Group> own) : group(std::move(own)) {}

  std::unique_ptr<Group> group;
  std::shared_ptr<PlanCache> plans = std::make_shared<PlanCache>();
};

}  // namespace shardkeep
