// One object of a pickle as a pickle of its own, so that Python can load it without the rest.
#pragma once

#include <string>
#include <vector>

#include "formats/torch/pickle.h"

namespace shardkeep {

struct Excerpt {
  std::string pickle;
  /// The ids of the Persistent objects in it.
  std::vector<const PickleObject*> persistent_ids;
};

Excerpt make_excerpt(const PickleObject& object, int protocol);

}  // namespace shardkeep
