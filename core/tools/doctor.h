// Whether a place is fit for the checkpoints of a long run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/mount.h"
#include "tools/context.h"

namespace shardkeep {

struct DoctorOptions {
  /// Unless it is a URL.
  std::optional<std::string> local_path = {};
  /// Of one checkpoint, if the user knows it.
  std::optional<std::int64_t> checkpoint_bytes = {};
  /// What each rank saves and loads.
  std::int64_t trial_bytes = 0;
};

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

Finding judge_mount(const Mount& mount);

/// Collective, and all ranks get the same. It works in a directory of its own, which it removes.
std::vector<Finding> diagnose(const ToolContext& context, Store& store,
                              const DoctorOptions& options);

}  // namespace shardkeep
