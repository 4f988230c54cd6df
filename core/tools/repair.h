#pragma once

#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

struct Repair {
  struct Action {
    std::string file;
    /// Empty for a file that is built anew.
    std::string source;
  };

  std::vector<Action> actions;
  /// Each is a file of which no copy is good, with the keys in it.
  std::vector<std::pair<std::string, std::vector<std::string>>> lost;
};

/// Mends the hosts' `parts` of a checkpoint of shardkeep's, from each other and from `backups`,
/// which are only read. With copies=2, a file that has one copy left gets another.
Repair repair(const ToolContext& context, const Stores& parts, const Stores& backups,
              bool only_shows);

}  // namespace shardkeep
