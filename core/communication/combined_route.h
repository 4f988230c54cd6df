// The route of a large job. It costs the shared store two or three requests for each host in a
// round, and rank 0 a few in all, where the direct route costs several for each rank.
//
//     key            posted by      value
//     current        rank 0         ID, while it waits for round 0
//     ID/N/roll      any follower   appended: a record for each bundle of messages of round N
//     ID/N/inbox     any follower   appended: the bundles that are too long to be in their records
//     ID/N/reply     rank 0         the common reply, or a table of each rank's
//
// Rank 0 reads the roll until it names all ranks, and the inbox only then. A bundle or a table that
// is longer still goes under ID/N/RANK or ID/N/reply/RANK.
//
// An ID is a random number of the group's, and a count. A follower learns the first by the
// handshake of the direct route, once. After that it can tell by itself whether "current" is new.
//
// The ranks of a host pass their messages to its speaker, who posts them as one bundle and brings
// back the reply (host_relay.h). Nothing depends on that. A rank that gets no help in time posts
// and reads for itself, so the roll still names just the ranks that are really missing.
#pragma once

#include <memory>

#include "communication/route.h"

namespace shardkeep {

/// Requires a group that has a Combiner.
std::unique_ptr<Route> make_combined_route(const Route::Context& context);

}  // namespace shardkeep
