// The jobs that load, and hold what they get against the ledger.
#pragma once

#include "job.h"

namespace shardkeep::simulation {

/// Runs beside saves and faults. `earlier` is the ledger from before the job started.
void read_beside(Rank& rank, const Ledger& earlier);

/// Runs when all is quiet, and loads every listed step. `has_had_rival` excuses all but the newest:
/// a manager may prune an unfinished step that another is just committing.
void judge(Rank& rank, bool has_had_rival);

}  // namespace shardkeep::simulation
