// Which ranks see the same checkpoint directory.
//
// The lowest rank that sees a directory is its leader. Only leaders list, commit and clean up, so
// the requests to a file system grow with the hosts and not with the ranks. Hosts that mount one
// shared directory each have a leader, because each sees it through caches of its own.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

/// Returns, for each rank, the lowest rank that has the same identity. A rank whose identity is
/// empty is its own leader.
std::vector<int> elect_leaders(const std::vector<std::string>& identities);

/// The result of electing leaders by Store::identity(), as one rank knows it.
struct Leadership {
  bool is_leader = false;
  /// True if rank 0 is the leader of all ranks.
  bool is_united = false;
  /// The leader of each rank. Only rank 0 has this list.
  std::vector<int> leaders = {};

  /// Collective, in one round.
  static Leadership elect(Session& session, Store& store);
  static auto fields(auto& self) { return std::tie(self.is_leader, self.is_united); }
};

}  // namespace shardkeep
