// Finds out what a checkpoint directory holds: manifests, DCP indexes, and what interrupted saves
// have left. Nothing here is collective or changes the directory. A failure of the storage throws.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "manifest/file_names.h"
#include "store/file_mode.h"
#include "store/store.h"

namespace shardkeep {

/// Lists the directory, and sorts the names by their meaning.
inline Listing list_checkpoint(Store& store) { return Listing::of(store.list("")); }

/// Like list_checkpoint(), but the path of a file gives an empty listing and no error.
Listing list_if_directory(Store& store);

/// A manifest as it lies in its file, with its save id.
struct StoredManifest {
  std::string id = {};
  std::string text = {};
};

/// Returns the listed manifest with the highest save id above `floor` that matches its checksum.
std::optional<StoredManifest> find_newest_manifest(Store& store, const Listing& listing,
                                                   const std::string& floor = "");

/// Lists the directory afresh, and returns the manifest of the save that has replaced save `id`, if
/// there is one.
inline std::optional<StoredManifest> find_successor(Store& store, const std::string& id) {
  return find_newest_manifest(store, list_checkpoint(store), id);
}

/// Returns whether a save later than `id` has committed. Unlike find_successor(), this also asks
/// .metadata, because a listing may be stale.
bool is_replaced(Store& store, const std::string& id);

/// Returns the id of an earlier checkpoint that somebody has copied back beside `newest`, as from a
/// backup, or "" if there is none. A checkpoint that `newest` has yet to delete does not count: the
/// clean-up marker tells the two cases apart. `published` is the save that .metadata names.
std::string find_copied_back_save(Store& store, const Listing& listing,
                                  const StoredManifest& newest, const std::string& published);

/// The DCP indexes in a directory: .metadata, and the __N.metadata of ranks that saved alone.
struct DcpIndexes {
  /// The id of the save that .metadata describes. Empty unless shardkeep wrote that file.
  std::string save_id;
  /// The name and the fingerprint of each index that stock DCP wrote.
  std::vector<std::pair<std::string, std::string>> stock;

  static DcpIndexes read(Store& store, const Listing& listing);
};

/// The traces of interrupted saves in one directory. save/reclaim.h clears them away.
struct Leftovers {
  /// The ids of saves that have a data directory here, and no sign of a commit.
  std::vector<std::string> uncommitted = {};
  /// The id of the highest manifest, whole or not.
  std::string last_commit = {};
  /// True if the clean-up marker of `last_commit` is still there.
  bool is_cleanup_due = false;

  static auto fields(auto& self) {
    return std::tie(self.uncommitted, self.last_commit, self.is_cleanup_due);
  }
};

/// What a new save finds in its directory. Each leader sends this to rank 0.
struct Predecessors {
  /// The highest save id in any name. The new id must sort above it.
  std::string highest_id = {};
  /// The fingerprints of stock DCP's indexes, which the new manifest records as replaced.
  std::vector<std::string> stock_indexes = {};
  /// Stock DCP's data files, which go after the commit. The leader keeps this list to itself.
  std::vector<std::string> stock_data = {};
  Leftovers leftovers = {};
  /// A file that transformers would take for the folder's model, if there is one.
  std::string model_file = {};
  /// The permission bits that the files of the checkpoint here have in common. Whoever may not read
  /// that checkpoint must not get to read the one that replaces it.
  int mode = FileMode::kOpenToAll;

  static Predecessors in(Store& store);
  static auto fields(auto& self) {
    return std::tie(self.highest_id, self.stock_indexes, self.leftovers, self.model_file,
                    self.mode);
  }
};

}  // namespace shardkeep
