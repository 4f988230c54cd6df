// From the boxes that ranks hold of one tensor to the pieces that are stored.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "format/manifest.h"

namespace shardkeep {

using HeldBoxes = std::map<Box, Ranks>;

/// Throws, naming the key and the place, unless the boxes hold every element exactly once.
void require_tiling(const std::string& name, const Dims& shape, const HeldBoxes& held,
                    int world_size);

/// The boxes that are tensor subclasses, with the sizes of their pickles.
using OpaqueBoxes = std::map<Box, std::int64_t>;

/// Opaque boxes stay whole. `group_of` numbers a set of ranks.
Layout cut_into_pieces(const Dims& shape, const HeldBoxes& held, const OpaqueBoxes& opaque,
                       std::int64_t max_elements, const std::function<int(Ranks)>& group_of);

}  // namespace shardkeep
