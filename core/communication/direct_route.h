// The route of a small job, and of any store that cannot append: each follower has a key of its own
// in each round.
//
//     key              posted by      value
//     hello/RANK       a follower     a random nonce
//     welcome/NONCE    rank 0         ID, which is random too
//     ID/N/RANK        a follower     its message in round N
//     ID/N/reply       rank 0         the common reply; or ID/N/reply/RANK, for one to each rank
#pragma once

#include <memory>

#include "communication/route.h"

namespace shardkeep {

std::unique_ptr<Route> make_direct_route(const Route::Context& context);

}  // namespace shardkeep
