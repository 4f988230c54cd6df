// One run of the simulation, which its scenario, seed and script determine in full.
#pragma once

#include <ostream>
#include <string>

#include "chaos.h"
#include "scenario.h"

namespace shardkeep::simulation {

struct RunResult {
  /// The first promise that was broken, or "".
  std::string violation;
  std::uint64_t trace_hash = 0;
  /// How many a Cue can choose from.
  std::int64_t exposed_operations = 0;
  Time worst_overrun{0};
  /// Whether the operation of every Cue came.
  bool has_met_cues = true;
};

RunResult run(const Scenario& scenario, std::uint64_t seed, const Script& script,
              Counters& counters, std::ostream* trace = nullptr);

}  // namespace shardkeep::simulation
