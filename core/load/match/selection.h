// Choosing, leaving out and renaming parts of a saved tree, by the names and globs of
// load/match/pattern.h.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "manifest/tree.h"

namespace shardkeep {

struct Selection {
  /// Saved names. Without them, all is chosen.
  std::optional<std::vector<std::string>> names;
  /// From a saved name to a new one; either may be empty. The longest that applies is taken.
  std::vector<std::pair<std::string, std::string>> renames;
  /// Saved names that are not chosen after all. One may apply to nothing that was saved.
  std::vector<std::string> excluded = {};
};

/// The dotted names of what is chosen or renamed as one: leaves, nodes that have versions, and
/// empty containers.
std::vector<std::string> entry_names(const std::vector<Node>& nodes);

/// Nodes that are not chosen stay, marked as left out. Throws if a name to choose or to rename
/// applies to nothing, or two entries get one name.
std::vector<Node> apply_selection(std::vector<Node> nodes, const Selection& selection);

/// For messages.
std::string top_level_keys(const std::vector<Node>& nodes);

}  // namespace shardkeep
