// Saves a Model through the core's Manager.
#pragma once

#include <memory>
#include <string>

#include "job.h"

namespace shardkeep::simulation {

/// What a trainer saves, and the plans that it keeps between its saves.
struct SaveSource {
  Model* model;
  const Rank* rank;
  std::shared_ptr<PlanCache> plans;

  [[nodiscard]] SaveOptions options() const;
};

/// Collective. Saves a step that is due or preempted, waits for its end, and returns its id. A save
/// in the background runs on `thread`.
std::string save_step(Manager& manager, std::int64_t step, const SaveSource& source,
                      std::unique_ptr<Workers>& thread);

}  // namespace shardkeep::simulation
