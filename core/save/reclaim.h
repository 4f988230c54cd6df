// Clears away what killed saves have left, before a new save needs the room.
//
// A crash leaves one of two things, and either would make the new save the third in the directory.
//
// The first is the data of a save that has not committed. That save may be dead, or may still be
// running in another job, and nothing tells which. So its commit is made impossible first:
//
//  1. Every leader deletes the save's draft, and syncs. A commit is the rename of that draft, so by
//     now the save has either committed or never will.
//  2. Only then does every leader list its directory again. A manifest on any host spares the save.
//  3. The data of the other saves is deleted.
//
// The second is the old checkpoint that a committed save had yet to delete. That save's commit is
// finished from step 5 of commit.h:
//
//  1. The ranks look for a whole copy of its manifest. Without one nothing is deleted, because a
//     load may need the old checkpoint.
//  2. Every host's directory gets that manifest and its .metadata, durably.
//  3. Only after a barrier does any host delete the old checkpoint.
#pragma once

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "communication/session.h"
#include "directory/contents.h"
#include "store/store.h"

namespace shardkeep {

/// What there is to clear, in the directories of all hosts together.
struct Reclaim {
  /// The ids of saves that have data, and no sign of a commit, in some directory.
  std::vector<std::string> uncommitted = {};
  /// The id of a save that committed but did not finish its clean-up. Empty if there is none.
  std::string interrupted = {};

  static Reclaim of(const std::vector<Leftovers>& by_rank);
  static auto fields(auto& self) { return std::tie(self.uncommitted, self.interrupted); }
};

/// Collective. Clears away what `reclaim` lists, which must be the same on all ranks, and takes no
/// round if it lists nothing. `id` is that of the new save, or empty if there is none.
void reclaim_room(Session& session, Store& store, const Reclaim& reclaim, bool is_leader,
                  const std::string& id);

/// Collective. Finds and clears the leftovers in a directory that no save is about to use, and
/// removes the directory if that leaves it empty. The data of an uncommitted save goes only if
/// `may_go` accepts its id.
void reclaim_directory(Session& session, Store& store, bool is_leader,
                       const std::function<bool(const std::string&)>& may_go);

/// Collective. Does what save `id` would have done after its commit. Returns false, and changes
/// nothing, if no host has a manifest of that save which can be decoded.
bool finish_commit(Session& session, Store& store, const std::string& id, bool is_leader);

}  // namespace shardkeep
