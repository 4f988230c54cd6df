// The jobs of a run that has a local tier, and what they check.
#pragma once

#include "job.h"
#include "trainer.h"

namespace shardkeep::simulation {

/// Restores, checks that against the ledger, and saves as often as the plan says. It goes on after
/// a failure, which only a fault, an outage of the root or a full disk may cause.
void train_on_tiers(Rank& rank, const Training& training);

/// The program of a job that has only the root. It loads every step there, and the latest.
void check_root_alone(Rank& rank);

}  // namespace shardkeep::simulation
