// Looks into a saved optimizer. Pure.
//
// A saved optimizer is a mapping. Its "state" has an entry for each parameter that has moments, and
// each of its "param_groups" lists the keys of its parameters. A key is a name or a position.
#pragma once

#include <string>
#include <vector>

#include "load/match/match.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// A parameter in a saved list of groups.
struct ListedParameter {
  /// Its key in the optimizer's "state", as text.
  std::string key;
  /// Whether that key is a number, and not a name.
  bool is_position = false;
  /// What the optimizer itself called it, in "param_names". May be empty.
  std::string own_name;
  /// Which list it is in. Pipeline stages each have their own: see list_stages().
  int stage = 0;
  int group = 0;
};

/// A saved optimizer, in a tree whose keys may have been selected and renamed.
struct SavedOptimizer {
  const Manifest* manifest = nullptr;
  const TreeIndex* tree = nullptr;
  /// The nodes as they were saved, before any selection.
  const std::vector<Node>* original = nullptr;
  /// The optimizer's node in the manifest.
  int node = 0;
  /// The parameters of all its groups, stage by stage.
  std::vector<ListedParameter> listed;
  /// This rank, if the world has the size that it had. Otherwise kNone.
  int rank = kNone;

  /// The number in `original` of a node of the manifest.
  [[nodiscard]] int origin_of(int saved) const {
    return manifest->nodes[saved].origin == kNone ? saved : manifest->nodes[saved].origin;
  }
  [[nodiscard]] const Node& as_saved(int saved) const { return (*original)[origin_of(saved)]; }
};

/// Plans the reading of lists of groups. Ranks may have saved different lists under one key, as
/// pipeline stages do, and each distinct list is called a stage.
///
/// The root of the result is a list with an item for each of `nodes`. That item is a list of its
/// stages: `rank`'s first, if it has one, and then from the lowest rank up. Keys that the load
/// leaves out are not there, but for those that list the parameters.
std::vector<ResultNode> list_stages(const Manifest& manifest, const TreeIndex& tree,
                                    const std::vector<int>& nodes, int rank);

/// The axes along which a stored tensor was cut between ranks.
std::vector<int> sharded_axes(const Manifest& manifest, int array);

}  // namespace shardkeep
