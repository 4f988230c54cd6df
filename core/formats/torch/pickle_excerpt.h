// Turns one object of a pickle into a pickle of its own, so that Python can load it without the
// rest.
#pragma once

#include <string>
#include <vector>

#include "formats/torch/pickle.h"

namespace shardkeep {

/// The pickle of one object, and of all that it refers to.
struct Excerpt {
  std::string pickle;
  /// The ids of the Persistent objects in it.
  std::vector<const PickleObject*> persistent_ids;
};

/// Pickles `object` again, with its sharing and cycles. `protocol` is that of the pickle that it
/// came from. Throws ErrorCode::Unsupported if the result is too deep or too large.
Excerpt make_excerpt(const PickleObject& object, int protocol);

}  // namespace shardkeep
