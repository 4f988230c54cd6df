// `shardkeep repair`: restores the files of a native checkpoint from other copies.
#pragma once

#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

/// What a repair has written, and what it could not restore.
struct Repair {
  /// One file that was written.
  struct Action {
    std::string file;
    /// The copy that it came from. Empty for a manifest or a .metadata.
    std::string source;
  };

  /// A data file that has no good copy, and the keys in it.
  struct LostFile {
    std::string file;
    std::vector<std::string> keys;
  };

  std::vector<Action> actions;
  std::vector<LostFile> lost;
};

/// Mends the hosts' directories from each other and from `backups`, which are only read. If the
/// save kept two copies, a file that has one left gets another. A dry run writes nothing, and
/// returns the same result. Throws if no copy of the manifest is whole.
Repair repair(const ToolContext& context, const Stores& host_dirs, const Stores& backups,
              bool is_dry_run);

}  // namespace shardkeep
