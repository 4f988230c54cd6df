// What whole saves and loads ask of the storage, with a thread for each rank.
#pragma once

#include <cstdint>

#include "job.h"

namespace shardkeep::scale {

struct Requests {
  /// A listing counts once for each page of 1,000 names, and an append not at all.
  std::int64_t all = 0;
  std::int64_t listings = 0;
  int rounds = 0;
};

/// Returns the requests of a save over an earlier one, and those of a load. All hosts share one
/// directory.
std::pair<Requests, Requests> count_requests(const Job& job);

}  // namespace shardkeep::scale
