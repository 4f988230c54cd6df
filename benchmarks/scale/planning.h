// The cost of planning a save and a load, for thousands of ranks in one process.
#pragma once

#include "job.h"
#include "meter.h"

namespace shardkeep::scale {

struct PlanningCost {
  // On rank 0:
  Cost plan;
  Cost proof;
  Cost dcp_index;
  std::int64_t received_bytes = 0;

  std::int64_t pieces = 0;
  std::int64_t manifest_bytes = 0;
  std::int64_t dcp_index_bytes = 0;
  /// From the start of one rank's load to its first read of data.
  double load_seconds = 0;
};

/// Every rank describes its state, and reports the pieces that its agenda has it write. To fit in
/// memory they share one decoded plan, and only what one rank loads is really written.
PlanningCost simulate_planning(const Job& job);

}  // namespace shardkeep::scale
