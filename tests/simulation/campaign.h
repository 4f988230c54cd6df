// Many runs, and their totals.
#pragma once

#include <string>

#include "run.h"

namespace shardkeep::simulation {

class Campaign {
 public:
  /// The campaign gives up after so many failures.
  explicit Campaign(int patience) : patience_(patience) {}

  /// Seeds [first, end), with faults at random.
  void run_seeds(std::uint64_t first, std::uint64_t end);
  /// One seed's scenario, with each fault at each of its operations in turn. A `stride` above 1
  /// leaves out all but one in so many of these runs.
  void sweep(std::uint64_t seed, int stride);
  /// Runs a seed twice, and requires one trace, which the next seed does not have.
  void check_replay(std::uint64_t seed);
  /// Each with seeds [0, `seeds`).
  void run_regressions(int seeds);
  void require_every_event();

  void print() const;
  [[nodiscard]] bool has_passed() const { return failures_ == 0; }

 private:
  RunResult run_seed(std::uint64_t seed);
  /// `words` are those with which the command replays it.
  RunResult record(RunResult result, const std::string& words);
  void complain(const std::string& complaint);

  int patience_;
  Counters counters_;
  std::int64_t runs_ = 0;
  std::int64_t failures_ = 0;
  Time worst_overrun_{0};
};

}  // namespace shardkeep::simulation
