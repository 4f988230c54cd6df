// The rounds in which all ranks of a load agree that their states match the checkpoint.
#pragma once

#include <string>
#include <vector>

#include "communication/session.h"
#include "load/match/match.h"
#include "load/match/match_report.h"

namespace shardkeep {

/// The entries that the caller wants left out. A pattern may also name keys that only the state
/// has.
struct Exclusions {
  std::vector<std::string> patterns;
  /// The saved tree, before any selection.
  const std::vector<Node>* saved = nullptr;
};

/// Collective. Pairs `target` with the saved tree, and returns the tree that the load is to give.
/// Throws unless that succeeds on all ranks. `report` gets the same contents on each.
std::vector<ResultNode> agree_on_match(Session& session, const Manifest& manifest,
                                       const State& target, const MatchOptions& options,
                                       const Exclusions& exclusions, MatchReport& report);

/// Collective. Chooses among the versions of replicas that differed, as a match does, for a DCP
/// planner. `wanted` has stored arrays, each with the boxes that the planner asks for. Returns the
/// array to read for each, and throws if the caller has to choose a version.
std::vector<int> agree_on_versions(Session& session, const Manifest& manifest,
                                   const std::vector<std::pair<int, std::vector<Box>>>& wanted,
                                   const FromRank& from_rank);

}  // namespace shardkeep
