// Planning for the planners that run under stock DCP's own writer and reader, which store each
// distinct shard as it is.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "state/state.h"

namespace shardkeep {

/// Chooses one writer for each distinct shard. Takes the state of every rank, of which only the
/// tensors' boxes matter. Returns for each rank the shards that it should write, each as an array
/// of its state and the shard's offsets. Throws Mismatch on a gap or an overlap.
std::vector<std::vector<std::pair<int, Dims>>> choose_shard_writers(
    const std::vector<State>& states);

/// Throws Damaged unless the chunks that a stock checkpoint has of a tensor hold each element once.
void require_stored_whole(const std::string& name, const Dims& shape,
                          const std::vector<Box>& chunks);

}  // namespace shardkeep
