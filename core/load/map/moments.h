// Lets an optimizer's moments follow their weights through a layout map. Pure.
//
// A new weight gets a new entry in the optimizer's "state", from the entries of its sources:
//
//   a moment of the weight's shape   is mapped as the weight is, with zeros for new elements
//   a single number, such as "step"  is taken over, if all sources have the same
//   anything else                    cannot be mapped, and fails a load that asks for it
#pragma once

#include <string>
#include <vector>

#include "load/map/layout_map.h"
#include "load/map/tree_editor.h"

namespace shardkeep {

/// What a map has done to the tensors outside any optimizer.
struct WeightChange {
  struct Before {
    std::string name;
    int node = kNone;
    int array = kNone;
    /// Whether the map has left it as it was, under its name.
    bool is_unchanged = false;
  };
  struct After {
    std::string name;
    int node = kNone;
    const MappedTensor* tensor = nullptr;
  };

  /// All tensors that the map was given.
  std::vector<Before> before;
  /// The tensors that are new or changed. Of tied ones, only the first.
  std::vector<After> after;
};

/// Changes every optimizer of the tree. `optimizers` is what find_optimizers() said before the map.
void carry_moments(TreeEditor& editor, const std::vector<int>& optimizers,
                   const WeightChange& change, const ArrayComparer& compare);

}  // namespace shardkeep
