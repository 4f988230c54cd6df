// Choosing and renaming parts of a saved tree. A name stands for the entry that has that dotted
// name, and for all whose names go on from it with a dot.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "format/tree.h"

namespace shardkeep {

struct Selection {
  /// Saved names. Without them, all is chosen.
  std::optional<std::vector<std::string>> names;
  /// From a saved name to a new one; either may be empty. The longest that applies is taken.
  std::vector<std::pair<std::string, std::string>> renames;
};

/// The dotted names of what is chosen or renamed as one: leaves, nodes that have versions, and
/// empty containers.
std::vector<std::string> entry_names(const std::vector<Node>& nodes);

/// Nodes that are not chosen stay, marked as left out. Throws if a name applies to nothing, or two
/// entries get one name.
std::vector<Node> apply_selection(const std::vector<Node>& nodes, const Selection& selection);

/// For messages.
std::string top_level_keys(const std::vector<Node>& nodes);

}  // namespace shardkeep
