// Scripted scenarios for races and crashes that random faults cause too rarely for a short run.
// Each injects its faults at chosen operations, so that a few seeds are enough. Most reproduce a
// bug that the simulation has found in the engine.
#pragma once

#include <string_view>
#include <vector>

#include "chaos.h"
#include "scenario.h"

namespace shardkeep::simulation {

struct Regression {
  std::string_view name;
  Scenario scenario;
  std::vector<Cue> cues;
};

std::vector<Regression> regressions();

}  // namespace shardkeep::simulation
