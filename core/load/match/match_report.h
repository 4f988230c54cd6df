// Decides whether a load goes ahead, from what all ranks found when they matched their states.
// Pure: the caller gathers the ranks' mismatches.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "load/match/match.h"

namespace shardkeep {

/// What a load that goes ahead has to tell its caller.
struct MatchReport {
  std::vector<std::string> warnings = {};
  /// The dotted names that the state has and the checkpoint lacks.
  std::vector<std::string> missing = {};
  /// The dotted names that the checkpoint has and no rank asks for.
  std::vector<std::string> unexpected = {};
  /// The dotted names of PerRank state that is left as it is.
  std::vector<std::string> skipped = {};

  static auto fields(auto& self) {
    return std::tie(self.warnings, self.missing, self.unexpected, self.skipped);
  }
};

/// The mismatches of all ranks as one. Each list keeps its order, and has each item once.
Mismatches join_mismatches(const std::vector<Mismatches>& all);

/// Applies the options to the joined mismatches, from which the caller has removed the saved nodes
/// that any rank asks for. Throws one Mismatch that lists everything wrong. Its key is the first
/// dotted name in that list.
MatchReport check_match(const Manifest& manifest, const Mismatches& mismatches,
                        const MatchOptions& options);

}  // namespace shardkeep
