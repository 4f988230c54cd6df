// The first step of a save: the ranks agree on who writes what. It touches no storage.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/save_options.h"
#include "group/session.h"
#include "plan/outline.h"

namespace shardkeep {

/// How many files had best be written at once.
struct Lanes {
  int per_host = 1;
  int per_rank = 1;
};

struct Plan {
  /// It lacks its id, and the sizes and checksums of its files.
  std::shared_ptr<Manifest> manifest;
  std::vector<std::string> warnings;
};

/// Collective. It takes one round if all ranks have the plan in their cache, and two otherwise.
Plan plan_save(Session& session, const Outline& outline, const Holdings& holdings, Lanes lanes,
               const SaveOptions& options);

}  // namespace shardkeep
