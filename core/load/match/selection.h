// Chooses, leaves out and renames parts of a saved tree, by the names and globs of pattern.h. Pure.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "manifest/tree.h"

namespace shardkeep {

/// Each name or glob here is about the saved names, and covers all that lies below what it fits.
struct Selection {
  /// What to choose. Without this, all is chosen.
  std::optional<std::vector<std::string>> names;
  /// From a saved name to a new one; either may be empty. The most specific one applies.
  std::vector<std::pair<std::string, std::string>> renames;
  /// What is not chosen after all. Unlike the others, one of these may fit nothing that was saved.
  std::vector<std::string> excluded = {};
};

/// The dotted names of a tree's entries. An entry is what is chosen or renamed as one: a leaf, a
/// node that has versions, or an empty container.
std::vector<std::string> entry_names(const std::vector<Node>& nodes);

/// The tree with its entries under their new names. Each node records its `origin`, and those that
/// are not chosen stay, marked as left out. Throws a Mismatch if a name to choose or to rename fits
/// nothing, and a Usage error if two chosen entries get one name.
std::vector<Node> apply_selection(std::vector<Node> nodes, const Selection& selection);

/// For messages: the root's keys that are not left out, in quotes.
std::string top_level_keys(const std::vector<Node>& nodes);

}  // namespace shardkeep
