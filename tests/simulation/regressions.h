// Scenarios that random seeds meet too rarely for a short run, each set up so that a few seeds meet
// it. Most are faults that the simulation has found in the engine.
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
