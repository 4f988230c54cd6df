// Publishing a checkpoint whose data is durable, and removing the one before it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "directory/contents.h"
#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

struct Commit {
  /// Only rank 0 needs to have its text.
  StoredManifest manifest;
  /// Builds .metadata. Called only on a rank that writes it.
  std::function<std::string()> dcp_index;
  bool is_leader = false;
  /// The data files of a stock checkpoint that lay in this leader's directory before the save.
  std::vector<std::string> stock_data;
  /// On rank 0, from open_draft().
  std::shared_ptr<FileWriter> draft = nullptr;
};

/// Creates the empty file that the commit will fill and rename to the manifest's name. So a
/// manifest is never seen half written, and whoever deletes the draft rules out the commit.
/// Null on a bucket, where the manifest is written directly.
std::shared_ptr<FileWriter> open_draft(Store& store, const std::string& id);
void discard_draft(Store& store, const std::string& id);

/// Collective. Returns whether this rank wrote a manifest, and so looks after its directory.
bool commit(Session& session, Store& store, const Commit& commit);

/// Gives this directory the manifest and .metadata of a save that is committed in another, or whose
/// commit was interrupted. Throws if a later save has committed.
void adopt_commit(const Session& session, Store& store, const Commit& commit);

/// Deletes the listed saves below the commit's, and then its marker. Returns what failed.
std::vector<std::string> remove_earlier(Store& store, const Listing& listing, const Commit& commit);

/// Comes before the manifest of save `id` appears in a directory. If that holds another checkpoint,
/// or the manifest has to be written in place, it leaves the marker which says that the save has
/// yet to end.
void mark_cleanup(Store& store, const Listing& listing, const std::string& id);

/// Comes before anything relies on a manifest that another process wrote, and may not have synced.
void sync_manifest(Store& store, const std::string& id);

/// Durably, so that a power cut cannot bring it back once its data is gone.
void remove_manifest(Store& store, const std::string& id);

/// Deletes the data files of one save, and nothing else.
void remove_data_directory(Store& store, const std::string& id);

/// Throws if another job has committed a later save than `id` in this directory.
void require_no_successor(Store& store, const std::string& id);
/// Throws if another job has begun a later save than `id` in this directory, committed or not.
void require_no_later_save(Store& store, const std::string& id);

}  // namespace shardkeep
