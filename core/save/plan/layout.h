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

/// A tensor to lay out. Its dotted name and the number of ranks serve only for messages.
struct LayoutRequest {
  std::string key;
  int world_size = 1;
  Dims shape;
};

/// Makes one piece of equal boxes, with all their ranks as its holder set. `holder_set_of` returns
/// the number of a set of ranks. Throws Mismatch, naming the place, unless the distinct boxes hold
/// every element exactly once.
Layout lay_out_shards(const LayoutRequest& request, std::vector<HeldBox> held,
                      const std::function<int(Ranks)>& holder_set_of);

/// Splits each piece that has more than `max_elements`, unless it is opaque.
void split_large_pieces(Layout& layout, std::int64_t max_elements, const OpaqueBoxes& opaque);

}  // namespace shardkeep
