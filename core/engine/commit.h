// Publishing a checkpoint whose data is durable, and removing the one before it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/directory.h"
#include "group/session.h"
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
};

/// Collective. Returns whether this rank wrote a manifest, and so looks after its directory.
bool commit(Session& session, Store& store, const Commit& commit);

/// Comes before anything relies on a manifest that another process wrote, and may not have synced.
void sync_manifest(Store& store, const std::string& id);

/// Durably, so that a power cut cannot bring it back once its data is gone.
void remove_manifest(Store& store, const std::string& id);

/// Deletes the data files of one save, and nothing else.
void remove_data_directory(Store& store, const std::string& id);

/// Throws if another job has committed a later save than `id` in this directory.
void require_no_successor(Store& store, const std::string& id);

}  // namespace shardkeep
