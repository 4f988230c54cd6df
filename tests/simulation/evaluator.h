// The job that evaluates a run's steps while its trainer goes on.
#pragma once

#include "job.h"

namespace shardkeep::simulation {

/// Follows a run beside its trainer: it loads each step, gives it a metric, and may pin one.
/// `earlier` is the ledger from before the job started.
void evaluate(Rank& rank, const Ledger& earlier);

}  // namespace shardkeep::simulation
