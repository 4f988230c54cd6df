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
  /// What the problems point to, and what can be done.
  std::vector<std::string> advice;
  /// What the format gives no means to check.
  std::vector<std::string> unverifiable;
};

/// Of shardkeep's own files, every copy in every part is checked. It throws only if there is no
/// checkpoint, or no access to it.
Verification verify(const ToolContext& context, const Stores& parts, bool requires_finite);

/// The files of `manifest` that the store has.
std::vector<int> files_present(Store& store, const Manifest& manifest);

}  // namespace shardkeep
