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

/// A tensor to cut into pieces.
struct CutRequest {
  /// The tensor's dotted name and the number of ranks serve only for messages.
  std::string key;
  int world_size = 1;
  Dims shape;
  /// A larger shard is split, unless it is opaque.
  std::int64_t max_elements = 1;
};

/// Makes one piece of equal boxes, with all their ranks as its holder set, and splits pieces that
/// are too large. `holder_set_of` returns the number of a set of ranks. Throws Mismatch, naming the
/// place, unless the distinct boxes hold every element exactly once.
Layout cut_into_pieces(const CutRequest& request, std::vector<HeldBox> held,
                       const OpaqueBoxes& opaque, const std::function<int(Ranks)>& holder_set_of);

}  // namespace shardkeep
