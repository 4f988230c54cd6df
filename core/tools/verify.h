#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

struct Verification {
  struct Problem {
    enum class Kind : std::uint8_t { Damaged, Missing, Gap, Overlap, NotFinite };

    Kind kind = Kind::Damaged;
    std::string what;
    // Each if it has one:
    std::optional<std::string> key = {};
    std::optional<Box> where = {};
    std::string file = {};
  };

  /// Nothing if the checkpoint cannot even be opened.
  std::optional<Format> format;
  int keys = 0;
  int files = 0;
  std::int64_t checked_bytes = 0;
  std::int64_t unchecked_bytes = 0;
  std::vector<Problem> problems;
  /// The other checkpoints in the folder, such as a Trainer's optimizer.pt, which were checked too.
  std::vector<std::string> also_checked = {};
  /// What the problems point to, and what can be done.
  std::vector<std::string> advice;
  /// What the format gives no means to check.
  std::vector<std::string> unverifiable;
};

/// Checks every checkpoint at the path and in the folders below it. Of shardkeep's own files, every
/// copy in every part is checked. It throws only if there is no checkpoint, or no access to it.
Verification verify(const ToolContext& context, const Stores& parts, bool requires_finite);

/// The same for just the checkpoint that a load would take, and none beside it. `files` receives
/// the names of its data files.
Verification verify_one(const ToolContext& context, const Stores& parts, bool requires_finite,
                        bool may_be_partial, std::vector<std::string>& files);

/// The files of `manifest` that the store has.
std::vector<int> files_present(Store& store, const Manifest& manifest);

}  // namespace shardkeep
