#include "campaign.h"

#include <algorithm>
#include <iomanip>
#include <iostream>

#include "base/error.h"
#include "regressions.h"

namespace shardkeep::simulation {

void Campaign::complain(const std::string& complaint) {
  ++failures_;
  std::cout << "FAILED in run " << runs_ << ": " << complaint << '\n' << std::flush;
}

RunResult Campaign::record(RunResult result, const std::string& words) {
  ++runs_;
  worst_overrun_ = std::max(worst_overrun_, result.worst_overrun);
  if (!result.violation.empty()) complain(concat("[replay ", words, "] ", result.violation));
  return result;
}

RunResult Campaign::run_seed(std::uint64_t seed) {
  return record(run(Scenario::draw(seed), seed, std::nullopt, counters_), std::to_string(seed));
}

void Campaign::run_seeds(std::uint64_t first, std::uint64_t end) {
  for (std::uint64_t seed = first; seed < end && failures_ < patience_; ++seed) run_seed(seed);
}

void Campaign::sweep(std::uint64_t seed, int stride) {
  const Scenario scenario = Scenario::draw(seed);
  const std::int64_t faults = std::ssize(kFaultNames);
  Counters uncounted;
  const std::int64_t operations =
      run(scenario, seed, std::vector<Cue>{}, uncounted).exposed_operations;
  for (std::int64_t i = 0; i < operations * faults && failures_ < patience_; i += stride) {
    const Cue cue{"", "", "", i / faults, static_cast<Fault>(i % faults)};
    record(run(scenario, seed, std::vector{cue}, counters_),
           concat(seed, " ", cue.skipped, " ", kFaultNames.at(i % faults)));
  }
}

void Campaign::run_regressions(int seeds) {
  for (const auto& [name, scenario, cues] : regressions()) {
    bool has_met_cues = false;
    for (int seed = 0; seed < seeds && failures_ < patience_; ++seed) {
      has_met_cues |=
          record(run(scenario, seed, cues, counters_), concat(seed, " ", name)).has_met_cues;
    }
    if (!has_met_cues && failures_ == 0)
      complain(concat(name, " waits for an operation that never comes"));
  }
}

void Campaign::check_replay(std::uint64_t seed) {
  const std::uint64_t first = run_seed(seed).trace_hash;
  if (run_seed(seed + 1).trace_hash == first) complain("two seeds have one trace");
  if (run_seed(seed).trace_hash != first) complain(concat("seed ", seed, " does not replay"));
}

void Campaign::require_every_event() {
  for (std::size_t i = 0; i < kEventNames.size(); ++i) {
    if (counters_.counts.at(i) == 0) complain(concat("there were no ", kEventNames.at(i)));
  }
}

void Campaign::print() const {
  const auto line = [](std::int64_t number, const char* name) {
    std::cout << std::setw(12) << number << "  " << name << '\n';
  };
  for (std::size_t i = 0; i < kEventNames.size(); ++i)
    line(counters_.counts.at(i), kEventNames.at(i));
  line(worst_overrun_ / std::chrono::milliseconds(1), "ms past its deadline, the latest call");
  line(runs_, "runs");
  line(failures_, "failures");
}

}  // namespace shardkeep::simulation
