// The commit protocol: publishing a checkpoint whose data is durable, and deleting the one before.
//
// The promise is that a directory holds a whole checkpoint, the old one or the new, whenever the
// job is killed or the power fails. Three rules give it. No name but .metadata is ever used twice,
// since all others contain a save id. A whole manifest in any host's directory is the commit, and a
// load takes the highest. A manifest exists only while all its data is durable.
//
// The steps, and why they come in this order:
//
//  1. Before any data is written, rank 0 creates an empty draft of the manifest. Another job can
//     stop this save from committing by deleting the draft (see reclaim.h).
//  2. When all data is durable and verified, rank 0 fills the draft. Rank 0 then gives up if
//     another job has begun a later save here, because that save may delete this one's files.
//  3. If anything older lies in the directory, rank 0 leaves a clean-up marker. The marker comes
//     before the manifest, so two checkpoints with a marker mean an unfinished clean-up, and two
//     without one mean that somebody has copied the older back, which must not be deleted unasked.
//  4. Rank 0 renames the draft, which is the commit. From just before that, a failure no
//     longer deletes the data, because a rename that reports an error may still have happened.
//     Buckets and storage without rename have no draft, and get the manifest under its own name.
//  5. After a barrier, each other leader opens the manifest. A leader that cannot find it has a
//     private directory, and writes the marker and the same manifest there.
//  6. Each rank that wrote a manifest replaces .metadata, for stock DCP's readers, and only then
//     looks for a higher manifest. In that order, the loser of a race between two jobs always
//     learns that it may have overwritten the winner's .metadata. The loser puts that back, and
//     fails.
//  7. After another barrier, no directory needs the old checkpoint, and the same ranks delete it:
//     manifests first, then data, and the marker last. A failure here is only a warning.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "communication/session.h"
#include "directory/contents.h"
#include "store/store.h"

namespace shardkeep {

/// What one rank knows of the save to commit.
struct Commit {
  /// Every rank needs the id, and only rank 0 the text.
  StoredManifest manifest;
  /// Returns the bytes of .metadata. Only a rank that writes that file calls this.
  std::function<std::string()> dcp_index;
  bool is_leader = false;
  /// The data files of a stock checkpoint that lay in this leader's directory before the save.
  std::vector<std::string> stock_data = {};
  /// On rank 0, the result of open_draft().
  std::shared_ptr<FileWriter> draft = nullptr;
};

/// Step 1. Creates the empty draft of the manifest of save `id`. Returns null where the storage is
/// a bucket or cannot rename.
std::shared_ptr<FileWriter> open_draft(Store& store, const std::string& id);

/// Deletes that draft, if there is one, so that save `id` can no longer commit by renaming it.
void discard_draft(Store& store, const std::string& id);

/// Steps 2 to 7. Collective. All data files must be durable. Returns whether this rank wrote a
/// manifest. Throws Conflict if another job has saved to the same path meanwhile.
bool commit(Session& session, Store& store, const Commit& commit);

// The rest are single steps, with which reclaim.h, the manager and the tools finish or delete the
// saves of others. None of them is collective.

/// Step 3. Leaves the clean-up marker of save `id` if `listing` shows any other save. The marker is
/// also left where the manifest is written in place, so that half a manifest is not taken for
/// damage.
void mark_cleanup(Store& store, const Listing& listing, const std::string& id);

/// Steps 5 and 6 for a save that was interrupted after its commit: gives this directory the
/// manifest and .metadata, unless it has them. `commit` must have the manifest's text. Throws
/// Conflict if it finds that a later save has committed.
void adopt_commit(const Session& session, Store& store, const Commit& commit);

/// Step 7. Deletes the listed saves with lower ids than the commit's, the stock data that it has
/// replaced, and then the markers. Returns a warning for each deletion that failed.
std::vector<std::string> remove_earlier(Store& store, const Listing& listing, const Commit& commit);

/// Makes a manifest and its name durable. Call this before relying on a manifest that another
/// process wrote, which may have been killed before it synced.
void sync_manifest(Store& store, const std::string& id);

/// Deletes a manifest durably, so that a power cut cannot bring it back once its data is gone.
void remove_manifest(Store& store, const std::string& id);

/// Deletes the data files of save `id`, and nothing else that lies beside them. A data directory
/// that is a link is unlinked, and not followed.
void remove_data_directory(Store& store, const std::string& id);

/// Throws Conflict if another job has committed a later save than `id` in this directory.
void require_no_successor(Store& store, const std::string& id);

/// Throws Conflict if another job has begun a later save than `id` here, committed or not.
void require_no_later_save(Store& store, const std::string& id);

}  // namespace shardkeep
