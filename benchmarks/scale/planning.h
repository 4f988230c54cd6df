// The cost of planning a save and a load, for thousands of ranks in one process.
#pragma once

#include "job.h"
#include "meter.h"

namespace shardkeep::scale {

struct PlanningCost {
  // Rank 0's costs of planning, of checking replicas and writes, and of building .metadata:
  Cost plan;
  Cost verification;
  Cost dcp_index;
  std::int64_t received_bytes = 0;

  std::int64_t pieces = 0;
  std::int64_t manifest_bytes = 0;
  std::int64_t dcp_index_bytes = 0;
  /// From the start of one rank's load to its first read of data.
  double load_seconds = 0;
};

/// Runs the planning and the verification of a save. Every rank describes its state, and reports
/// the pieces that the plan has it write. To fit in memory the ranks share one decoded plan, and
/// only the files that one rank loads are really written.
PlanningCost simulate_planning(const Job& job);

}  // namespace shardkeep::scale
