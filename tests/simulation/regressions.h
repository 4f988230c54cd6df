// Faults that the simulation has found in the engine, each set up so that a few seeds meet it.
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
