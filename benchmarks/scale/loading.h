// The time that one rank of a large job takes to plan its load.
#pragma once

#include "communication/session.h"
#include "job.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep::scale {

/// Collective. Loads the tensors of `state`, and ignores keys that only one side has.
void load_tensors(Session& session, Store& store, const State& state);

/// Writes the files that `rank` needs into memory, and loads its state from there. Returns the
/// median seconds up to its first read of data: the listings, the manifest, the match, the files'
/// indexes and the plan of reads.
double time_load_plan(const Job& job, int rank, Manifest manifest);

}  // namespace shardkeep::scale
