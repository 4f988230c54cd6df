// Records the requests that a large job's save makes to the shared key-value store.
#pragma once

#include <ostream>

#include "job.h"

namespace shardkeep::scale {

/// Runs the rounds of a save whose plan is cached, with a thread for each rank, and writes a line
/// for each request: "stall" or "later", the rank, the verb, the key and the bytes of the value.
/// Looks that find nothing are left out, as their number depends on this machine. Without
/// `combines`, the messages take the direct route.
void record_traffic(const Job& job, bool combines, std::ostream& out);

}  // namespace shardkeep::scale
