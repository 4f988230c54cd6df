// Decides whether a load goes ahead, from what all ranks found when they matched their states.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "load/match/match.h"

namespace shardkeep {

struct MatchReport {
  std::vector<std::string> warnings;
  // The dotted names that the load leaves unmatched:
  std::vector<std::string> missing;     // in the checkpoint
  std::vector<std::string> unexpected;  // by the state
  std::vector<std::string> skipped;     // PerRank state of another world size

  static auto fields(auto& self) {
    return std::tie(self.warnings, self.missing, self.unexpected, self.skipped);
  }
};

/// `findings` are those of all ranks, with only the saved nodes that nobody asks for. Throws one
/// error that lists everything wrong.
MatchReport check_match(const Manifest& manifest, const Mismatches& findings,
                        const MatchOptions& options);

}  // namespace shardkeep
