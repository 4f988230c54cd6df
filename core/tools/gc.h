#pragma once

#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

struct GcOptions {
  bool deletes = false;
  /// What began since may still be in flight.
  Clock::Duration least_age{0};
  /// The user's word that no other host has a directory of its own.
  bool has_all_hosts = false;
};

struct Leftover {
  std::string path;
  std::int64_t bytes = 0;
  std::string what;
  /// Empty if it is garbage.
  std::string why_spared = {};
};

/// In a checkpoint's directory, or in those of the steps under a manager's root. `parts` are the
/// hosts' copies of that directory. It deletes only what shardkeep wrote.
std::vector<Leftover> collect_garbage(const ToolContext& context, const Stores& parts,
                                      const GcOptions& options);

}  // namespace shardkeep
