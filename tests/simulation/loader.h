// The jobs that load, and check what they get against the ledger.
#pragma once

#include "job.h"

namespace shardkeep::simulation {

/// How many timeouts a restore may take, as it lists and loads anew for each step that it tries.
inline constexpr int kRestoreTimeouts = 4;

/// Collective. Loads the checkpoint in `store` into a model of this rank's.
Ledger::Loaded load_model(const Rank& rank, Session& session, Store& store, std::int64_t step);
/// A StepLoader that calls load_model(), and leaves its result in `loaded`.
StepLoader loader_into(Rank& rank, Ledger::Loaded& loaded);

/// Reports a file that all of several kept steps share, where the run keeps more than one.
void check_shared_files(Rank& rank, const History& history);

/// The program of a job that loads once, beside saves and faults. `earlier` is the ledger from
/// before the job started.
void read_beside(Rank& rank, const Ledger& earlier);

/// The program of the last job, which runs when all is quiet and loads every listed step.
/// `has_had_other_manager` excuses all but the newest, since a manager may prune an unfinished step
/// that another is just committing.
void check_final_state(Rank& rank, bool has_had_other_manager);

}  // namespace shardkeep::simulation
