// The directories of Orbax. A run's root has one for each step, such as 300 or checkpoint_000300.
// A step has one for each "item" that was saved, or else is itself its only item. An item is
// usually a tree of arrays, which its file _METADATA describes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

inline constexpr const char* kTreeMetadataName = "_METADATA";

/// One item of a step.
struct OrbaxItem {
  enum class Kind : std::uint8_t { Tree, Json, Other };

  Kind kind = Kind::Tree;
  /// The item's directory, with a final slash. Empty if that is the step's own.
  std::string prefix = {};
  /// The item's key in the loaded state. Empty if its tree is the whole checkpoint.
  std::string key = {};
  /// The names in its directory.
  std::vector<std::string> names = {};
};

/// The items of the step whose directory has these names. Throws if one is unfinished.
std::vector<OrbaxItem> list_orbax_items(Store& step, const std::vector<std::string>& names);

// The functions of the FormatRow.
std::optional<Discovery> discover_orbax(Store& store, const Listing& listing);
ForeignRun find_orbax_steps(Store& root, const std::vector<std::string>& names, StepSearch search);
bool is_orbax_directory(const std::vector<std::string>& names);

}  // namespace shardkeep
