#include <malloc.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "campaign.h"
#include "regressions.h"

namespace shardkeep::simulation {
namespace {

constexpr const char* kUsage = R"(usage:
  simulation                                 a quick slice of all that follows
  simulation seeds FIRST END [FAILURES]      seeds [FIRST, END), with faults at random
  simulation sweep FIRST END [FAILURES]      their scenarios, with each fault at each operation
  simulation replay SEED [OPERATION FAULT]   one run, with its trace
  simulation replay SEED REGRESSION          likewise, for a scenario of regressions.cc
The first three stop after FAILURES runs have failed, by default one.
)";

using Arguments = std::vector<std::string>;

void run_slice(Campaign& campaign) {
  campaign.run_regressions(25);
  campaign.run_seeds(0, 500);
  campaign.sweep(0, 11);
  if (!campaign.has_passed()) return;
  for (std::uint64_t seed = 0; seed < 20; seed += 2) campaign.check_replay(seed);
  campaign.require_every_event();
}

bool replay(const Arguments& arguments) {
  const std::uint64_t seed = std::stoull(arguments[1]);
  Scenario scenario = Scenario::draw(seed);
  Script script;
  if (arguments.size() == 3) {
    const std::vector<Regression> all = regressions();
    const auto found = std::ranges::find(all, arguments[2], &Regression::name);
    if (found == all.end()) throw std::invalid_argument("no such regression");
    scenario = found->scenario;
    script = found->cues;
  } else if (arguments.size() == 4) {
    const auto* name = std::ranges::find(kFaultNames, arguments[3]);
    if (name == kFaultNames.end()) throw std::invalid_argument("no such fault");
    const auto fault = static_cast<Fault>(name - kFaultNames.begin());
    script = {Cue{"", "", "", std::stoll(arguments[2]), fault}};
  }
  Counters counters;
  const RunResult result = run(scenario, seed, script, counters, &std::cout);
  std::cout << "trace hash " << std::hex << result.trace_hash << '\n'
            << (result.violation.empty() ? "passed" : "FAILED: " + result.violation) << '\n';
  return result.violation.empty();
}

bool obey(const Arguments& arguments) {
  const std::size_t count = arguments.size();
  if (count >= 2 && count <= 4 && arguments[0] == "replay") return replay(arguments);
  Campaign campaign(count == 4 ? std::stoi(arguments[3]) : 1);
  const bool has_range = count == 3 || count == 4;
  if (count == 0) {
    run_slice(campaign);
  } else if (has_range && arguments[0] == "seeds") {
    campaign.run_seeds(std::stoull(arguments[1]), std::stoull(arguments[2]));
  } else if (has_range && arguments[0] == "sweep") {
    const std::uint64_t end = std::stoull(arguments[2]);
    for (std::uint64_t seed = std::stoull(arguments[1]); seed < end; ++seed)
      campaign.sweep(seed, 1);
  } else {
    throw std::invalid_argument("no such command");
  }
  campaign.print();
  return campaign.has_passed();
}

}  // namespace
}  // namespace shardkeep::simulation

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // The engine's buffers are large, and to map each anew would take most of a run's time.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // NOLINT(concurrency-mt-unsafe)
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);   // NOLINT(concurrency-mt-unsafe)
#endif
  try {
    return shardkeep::simulation::obey({argv + 1, argv + argc}) ? 0 : 1;
  } catch (const std::invalid_argument&) {
    std::cerr << shardkeep::simulation::kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "FAILED: " << error.what() << '\n';
    return 1;
  }
}
