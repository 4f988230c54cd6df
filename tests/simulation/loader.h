// The jobs that load, and hold what they get against the ledger.
#pragma once

#include "job.h"

namespace shardkeep::simulation {

/// A restore lists and loads anew for each step that it tries.
inline constexpr int kRestoreTimeouts = 4;

/// Collective. Loads the checkpoint in `store` into a model of this rank's.
Ledger::Loaded load_model(const Rank& rank, Session& session, Store& store, std::int64_t step);
/// The same for a Manager, which leaves what it got in `loaded`.
StepLoader loader_into(Rank& rank, Ledger::Loaded& loaded);

/// Runs beside saves and faults. `earlier` is the ledger from before the job started.
void read_beside(Rank& rank, const Ledger& earlier);

/// Runs when all is quiet, and loads every listed step. `has_had_rival` excuses all but the newest:
/// a manager may prune an unfinished step that another is just committing.
void check_match(Rank& rank, bool has_had_rival);

}  // namespace shardkeep::simulation
