// From the boxes that ranks hold of one tensor to the pieces that are stored.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// A box, and a rank that holds it.
using HeldBox = std::pair<const Box*, int>;

/// The boxes that are tensor subclasses, with the sizes of their pickles.
using OpaqueBoxes = std::map<Box, std::int64_t>;

struct CutRequest {
  /// For messages.
  std::string name;
  int world_size = 1;
  Dims shape;
  /// For all but the opaque boxes, which stay whole.
  std::int64_t max_elements = 1;
};

/// `holder_set_of` numbers a set of ranks. Throws, naming the key and the place, unless the
/// distinct boxes hold every element exactly once.
Layout cut_into_pieces(const CutRequest& request, std::vector<HeldBox> held,
                       const OpaqueBoxes& opaque, const std::function<int(Ranks)>& holder_set_of);

}  // namespace shardkeep
