// Clearing away what killed saves have left, before a new save needs the room.
//
// A crash leaves one of two things: the data of a save that never committed, or the checkpoint that
// a committed save had yet to delete. Either would make the new save the third in the directory.
#pragma once

#include <string>
#include <vector>

#include "directory/contents.h"

namespace shardkeep {

/// What there is to clear, in the directories of all hosts together.
struct Reclaim {
  std::vector<std::string> uncommitted;
  /// A save that committed, and did not get to the end of its clean-up. May be empty.
  std::string interrupted;

  static Reclaim of(const std::vector<Leftovers>& by_rank);
  static auto fields(auto& self) { return std::tie(self.uncommitted, self.interrupted); }
};

/// Collective, and takes no round if there is nothing to clear. A save that is still running in
/// another job either commits first and is spared, or can no longer commit. `id` is the new save's.
void reclaim_room(Session& session, Store& store, const Reclaim& reclaim, bool is_leader,
                  const std::string& id);

/// Collective. The same for a directory that no save is about to use, which goes if it is empty
/// then.
void reclaim_directory(Session& session, Store& store, bool is_leader);

/// Collective. Does what save `id` would have done after its commit: every host's directory gets
/// the manifest durably, and loses the checkpoint before. False if no host has that manifest whole.
bool finish_commit(Session& session, Store& store, const std::string& id, bool is_leader);

}  // namespace shardkeep
