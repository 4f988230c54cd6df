// The rounds in which all ranks of a load agree that their states match the checkpoint.
#pragma once

#include <string>
#include <vector>

#include "communication/session.h"
#include "load/match/match.h"
#include "load/match/match_report.h"

namespace shardkeep {

/// What a load leaves out on request. It may also name keys that only the state has.
struct Exclusions {
  std::vector<std::string> patterns;
  /// The saved tree, before any selection.
  const std::vector<Node>* saved = nullptr;
};

/// Collective. Pairs `target` with the saved tree, and throws unless that succeeds on all ranks.
std::vector<ResultNode> agree_on_match(Session& session, const Manifest& manifest,
                                       const State& target, const MatchOptions& options,
                                       const Exclusions& exclusions, MatchReport& match_report);

/// Collective. The same choice of versions for a DCP planner, which asks for boxes of stored
/// arrays. Returns the array to read for each, and throws if the caller has to choose one.
std::vector<int> agree_on_versions(Session& session, const Manifest& manifest,
                                   const std::vector<std::pair<int, std::vector<Box>>>& wanted,
                                   const FromRank& from_rank);

}  // namespace shardkeep
