// Planning for stock DCP's own writer and reader. They store each distinct shard as it is.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "state/state.h"

namespace shardkeep {

/// From every rank's state, of which only the tensors' boxes matter: for each rank, the arrays of
/// its state and the offsets of the shards that it should write. Throws on a gap or an overlap.
std::vector<std::vector<std::pair<int, Dims>>> choose_shard_writers(
    const std::vector<State>& states);

/// Throws unless the chunks that a stock checkpoint has of a tensor hold each element once.
void require_stored_whole(const std::string& name, const Dims& shape,
                          const std::vector<Box>& chunks);

}  // namespace shardkeep
