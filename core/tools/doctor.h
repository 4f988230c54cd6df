// `shardkeep doctor`: tells whether a place is fit for the checkpoints of a long run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

struct DoctorOptions {
  /// The place's path on this machine, or nothing for a URL.
  std::optional<std::string> local_path = {};
  /// The size of one real checkpoint, if the user knows it.
  std::optional<std::int64_t> checkpoint_bytes = {};
  /// The bytes that each rank saves and loads in the trial.
  std::int64_t trial_bytes = 0;
  /// Whether the place is meant as a local tier. `checkpoint_bytes` is then one host's share.
  bool is_local_tier = false;
};

/// The outcome of one check. Its topic is "storage", "space", "access", "reuse", "sharing" or
/// "speed".
struct Finding {
  enum class Level : std::uint8_t { Fine, Warning, Problem };

  Level level = Level::Fine;
  std::string topic;
  std::string text;
  std::string remedy = {};

  auto operator<=>(const Finding&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.level, self.topic, self.text, self.remedy);
  }
};

/// Checks the kind of storage, its free space and the right to use it, and then times a save and a
/// load in a directory of its own, which it removes. Collective: all ranks get the same findings.
std::vector<Finding> diagnose(const ToolContext& context, Store& store,
                              const DoctorOptions& options);

}  // namespace shardkeep
