// Finding out what a checkpoint directory holds, and which ranks see the same one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manifest/file_names.h"
#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

/// For each rank, the lowest rank with its Store::identity(). Only these leaders list, commit and
/// clean up, so the requests to a file system grow with the hosts and not with the ranks.
std::vector<int> elect_leaders(const std::vector<std::string>& identities);

struct Leadership {
  bool is_leader = false;
  /// Whether all ranks have one and the same.
  bool is_united = false;
  /// Only on rank 0: elect_leaders() of all ranks.
  std::vector<int> leaders = {};

  /// Collective.
  static Leadership elect(Session& session, Store& store);
  static auto fields(auto& self) { return std::tie(self.is_leader, self.is_united); }
};

inline Listing list_checkpoint(Store& store) { return Listing::of(store.list("")); }

struct StoredManifest {
  std::string id;
  std::string text;
};

/// The highest listed manifest above `floor` that matches its checksum.
std::optional<StoredManifest> find_newest_manifest(Store& store, const Listing& listing,
                                                   const std::string& floor = "");

/// Like list_checkpoint(), but the path of a file gives an empty listing and no error.
Listing list_if_directory(Store& store);

/// Whether a save after `id` has committed. It also asks .metadata, as a listing may be stale.
bool is_replaced(Store& store, const std::string& id);

/// A manifest above `id` in a fresh listing, which means that another save has replaced that one.
inline std::optional<StoredManifest> find_successor(Store& store, const std::string& id) {
  return find_newest_manifest(store, list_checkpoint(store), id);
}

/// An earlier checkpoint that has been copied back beside `newest`, as a backup would be; empty if
/// there is none. One that `newest` has yet to delete does not count, as a marker tells of that.
/// `published` is the save that .metadata names.
std::string find_returned_save(Store& store, const Listing& listing, const StoredManifest& newest,
                               const std::string& published);

/// The DCP indexes in a directory.
struct DcpIndexes {
  /// The save that .metadata belongs to, if shardkeep wrote it.
  std::string owner;
  /// The names and fingerprints of those that stock DCP wrote.
  std::vector<std::pair<std::string, std::string>> stock;

  static DcpIndexes read(Store& store, const Listing& listing);
};

/// The traces of interrupted saves in a directory.
struct Leftovers {
  /// Saves that have files here, and no sign of a commit.
  std::vector<std::string> uncommitted;
  /// The highest manifest, whole or not, and whether its save has yet to clean up.
  std::string last_commit;
  bool is_cleanup_due = false;

  static auto fields(auto& self) {
    return std::tie(self.uncommitted, self.last_commit, self.is_cleanup_due);
  }
};

/// What a save finds in its directory.
struct Predecessors {
  std::string highest_id;
  /// The fingerprints of stock DCP's indexes, and the data files that go when those are replaced.
  std::vector<std::string> stock_indexes;
  std::vector<std::string> stock_data;
  Leftovers leftovers = {};
  /// A file that transformers would take for the folder's model, if there is one.
  std::string model_file = {};

  static Predecessors in(Store& store);
  static auto fields(auto& self) {
    return std::tie(self.highest_id, self.stock_indexes, self.leftovers, self.model_file);
  }
};

}  // namespace shardkeep
