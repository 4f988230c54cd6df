// `shardkeep gc`: finds what interrupted saves and conversions have left behind, and deletes it.
#pragma once

#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

struct GcOptions {
  /// Whether to delete the garbage, or only to list it.
  bool deletes = false;
  /// A save that began less than this ago may still be running, and is spared.
  Clock::Duration least_age{0};
  /// The user's word that no other host has a directory of its own.
  bool has_all_hosts = false;
};

/// A file or a data directory that the current checkpoint does not need.
struct Leftover {
  std::string path;
  /// What deleting it frees, which leaves out the files that other steps share.
  std::int64_t bytes = 0;
  std::string what;
  /// Why deleting it might lose something. Empty if it is garbage.
  std::string why_spared = {};
};

/// Looks in a checkpoint's directory, or in those of the steps under a manager's root. It deletes
/// only what shardkeep wrote, and spares whatever may be running or may be the only good copy.
std::vector<Leftover> collect_garbage(const ToolContext& context, const Stores& host_dirs,
                                      const GcOptions& options);

}  // namespace shardkeep
