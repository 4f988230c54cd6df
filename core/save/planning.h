// The first step of a save: the ranks agree on who writes what. It touches no storage.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "communication/session.h"
#include "save/plan/description.h"
#include "save/save_options.h"

namespace shardkeep {

/// How many files had best be written at once.
struct Lanes {
  int per_host = 1;
  int per_rank = 1;

  static auto fields(auto& self) { return std::tie(self.per_host, self.per_rank); }
};

/// What one rank brings to the planning.
struct PlanRequest {
  /// From describe().
  DedupGather::Parts description;
  Lanes lanes;
  /// See has_uncompared_copies().
  bool has_uncompared_copies = false;
};

struct Plan {
  /// It lacks its id, and the sizes and checksums of its files.
  std::shared_ptr<Manifest> manifest;
  PlanFindings findings;
};

/// Collective, in two rounds.
Plan plan_save(Session& session, PlanRequest request, const SaveOptions& options);

/// The same for a rank other than 0 that will not look at the plan. A simulation has thousands of
/// them in one process, where they share one.
void attend_planning(Session& session, PlanRequest request, const SaveOptions& options);

}  // namespace shardkeep
