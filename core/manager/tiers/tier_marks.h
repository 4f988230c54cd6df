// The files that tie local directories to their run, and prove that their steps are still its
// newest. docs/format.md lists the names.
//
// A run with a local tier has a random id, as a mark in its root and in each local directory. So a
// directory of another run is refused, even one whose root had the same path.
//
// A local directory of this run can be stale too: the job may have gone on from the root on other
// hosts, and come back. Clocks cannot tell that, so it is recorded. Each manager leaves a claim in
// the local directories, with a random tag and the id of the root's last change. Whatever it drains
// has that tag in its id. A directory is current if the root's last commit or rollback is no later
// than one of its claims says, has the tag of one, or is a rollback that the local tier has too.
// Otherwise another job has gone on from the root, and the directory's steps are off the line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "manager/history.h"
#include "store/store.h"

namespace shardkeep {

struct TierClaim {
  Store* root;
  Store* local;
  /// The root's path as rank 0 has it.
  std::string root_path;
  /// This manager's tag, which is the same on all ranks.
  std::uint64_t tag;
  /// What a scan of the root has just found. Only rank 0's counts.
  const History* history;
  const std::vector<Note>* notes;
  /// RunRoot::is_owner() after that scan.
  bool owns_root;
};

/// Collective. Makes the local directories this run's, deletes the steps of those that are stale,
/// and leaves a claim in each. Returns the run's id. Throws, and changes nothing, if a directory is
/// not fit to be a local tier or belongs to another run.
std::string claim_local_tier(Session& session, const TierClaim& claim);

/// Throws ErrorCode::StorageFailed unless the root still has the mark of this run. It lacks that if
/// its disk is no longer mounted, for example.
void require_run_mark(Store& root, const std::string& run_id);

/// Whether a root with these names is that of a run which has had a local tier.
bool has_run_mark(const std::vector<std::string>& names);

/// If the directory, which has these names, is a local tier: the path of its root.
std::optional<std::string> find_root_of_local_tier(Store& directory,
                                                   const std::vector<std::string>& names);

}  // namespace shardkeep
