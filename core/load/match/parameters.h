// Pairs the parameters of a live optimizer with those of a saved one.
//
// A saved optimizer is a mapping. Its "state" has an entry for each parameter that has moments, and
// each of its "param_groups" lists the keys of its parameters. A key is a name or a position.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manifest/manifest.h"
#include "load/match/match.h"

namespace shardkeep {

/// What a weight was called before a conversion renamed it. Its moments are still under that name.
struct FormerName {
  std::string dotted;
  /// The end of that, which was its key in its container.
  std::string key;

  [[nodiscard]] std::string to_note() const;
  static std::optional<FormerName> in_note(std::string_view note);
};

/// A place at which the state that is being loaded has a parameter. Tied weights have several.
struct ParameterPlace {
  /// The dotted name of its module in the state, and its own within that module.
  std::string module;
  std::string name;
  /// Its node in the state, and the saved tensor that fills it. Either may be kNone.
  int target = kNone;
  int saved = kNone;
};

struct LiveParameter {
  std::vector<ParameterPlace> places;
  /// What the optimizer itself calls it, if anything.
  std::string own_name;
  int group = 0;
};

/// A parameter in a saved list of groups.
struct ListedParameter {
  std::string key;
  bool is_position = false;
  std::string own_name;
  /// Pipeline stages each have a list of their own. See list_stages().
  int stage = 0;
  int group = 0;
};

struct ParameterPair {
  /// Its position among the listed parameters, or kNone.
  int listed = kNone;
  /// The saved node of its entry in "state", or kNone.
  int entry = kNone;
};

/// A saved optimizer, in a tree whose keys may have been selected and renamed.
struct SavedOptimizer {
  const Manifest* manifest = nullptr;
  const TreeIndex* tree = nullptr;
  /// The nodes as they were saved.
  const std::vector<Node>* original = nullptr;
  int node = 0;
  std::vector<ListedParameter> listed;
  /// This rank, if the world has the size that it had. Otherwise kNone.
  int rank = kNone;
};

/// For each live parameter, its partner, which has neither field if the checkpoint lacks it.
///
/// A parameter follows its weight: it gets the moments that were saved under the name of the tensor
/// that fills it. Next come the optimizer's own names. A position counts only for what has no name
/// on one side, and it throws if anything contradicts that position.
std::vector<ParameterPair> pair_parameters(const SavedOptimizer& saved,
                                           const std::vector<LiveParameter>& live);

/// The distinct forms in which ranks saved these lists of groups, as a tree to read. Its root is a
/// list with an item for each node, which is a list of that node's forms: `rank`'s first, if it has
/// one, and then from the lowest rank up. Keys that a load leaves out are not there, but for those
/// that list the parameters.
std::vector<ResultNode> list_stages(const Manifest& manifest, const TreeIndex& tree,
                                    const std::vector<int>& nodes, int rank);

/// The axes along which a stored tensor was cut between ranks.
std::vector<int> sharded_axes(const Manifest& manifest, int array);

}  // namespace shardkeep
