// The holder sets of a manifest that is being built, each stored once.
#pragma once

#include <map>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// Numbers sets of ranks, and appends each new one to Manifest::holder_sets. That invalidates
/// references to the earlier ones.
class HolderSetTable {
 public:
  /// The manifest must have its world size, and no holder sets yet.
  explicit HolderSetTable(Manifest& manifest)
      : sets_(&manifest.holder_sets), lone_(manifest.world_size, kNone) {}

  int number_of(Ranks ranks);
  /// The same for the set of just this rank.
  int number_of_lone(int rank);
  /// Returns the number of the union of some holder sets, which are given by their numbers.
  int union_of(std::vector<int> numbers);

 private:
  std::vector<Ranks>* sets_;
  /// By rank. Sets of one rank are so common that they bypass the map.
  std::vector<int> lone_;
  std::map<Ranks, int> numbers_;
  std::map<std::vector<int>, int> unions_;
};

}  // namespace shardkeep
