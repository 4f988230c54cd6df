#include "directory/contents.h"

#include <algorithm>

#include "base/contains.h"
#include "base/error.h"
#include "formats/dcp/index_writer.h"
#include "formats/model_folder.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"

namespace shardkeep {
namespace {

/// Predecessors::mode, from one file of each kind.
int common_mode(Store& store, const Listing& listing) {
  int mode = FileMode::kOpenToAll;
  const auto include = [&](const std::string& name) {
    mode &= store.mode(name).value_or(FileMode::kOpenToAll);
  };
  if (!listing.manifest_ids.empty()) {
    const std::string& id = listing.manifest_ids.front();
    include(manifest_name(id));
    include(data_file_name(id, 0));
    mode &= readers_through(store, data_directory(id));
  }
  if (!listing.dcp_indexes.empty()) include(listing.dcp_indexes.front());
  if (!listing.stock_data.empty()) include(listing.stock_data.front());
  return mode;
}

}  // namespace

std::optional<StoredManifest> find_newest_manifest(Store& store, const Listing& listing,
                                                   const std::string& floor) {
  for (const std::string& id : listing.manifest_ids) {
    if (id <= floor) break;
    auto text = read_manifest_file(store, id);
    if (text && is_whole_manifest(*text)) return StoredManifest{.id = id, .text = std::move(*text)};
  }
  return std::nullopt;
}

Listing list_if_directory(Store& store) {
  try {
    return list_checkpoint(store);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotADirectory) throw;
    return {};
  }
}

bool is_replaced(Store& store, const std::string& id) {
  const Listing listing = list_checkpoint(store);
  return DcpIndexes::read(store, listing).save_id > id || find_newest_manifest(store, listing, id);
}

std::string find_copied_back_save(Store& store, const Listing& listing,
                                  const StoredManifest& newest, const std::string& published) {
  const auto is_unexplained = [&](const Listing& seen, const std::string& id) {
    return id < newest.id && contains(seen.manifest_ids, id) && contains(seen.data_ids, id) &&
           contains(seen.manifest_ids, newest.id) && !seen.has_cleanup_marker(newest.id);
  };
  for (const std::string& id : listing.manifest_ids) {
    if (!is_unexplained(listing, id)) continue;
    // The first release wrote no markers. Beside one of its saves, the only sign of a copy is that
    // .metadata names the earlier save again.
    if (id != published && !summarize_manifest(newest.text).marks_cleanup) continue;
    // A listing is not atomic, and may have missed a marker that was just being written.
    if (is_unexplained(list_checkpoint(store), id)) return id;
  }
  return "";
}

DcpIndexes DcpIndexes::read(Store& store, const Listing& listing) {
  DcpIndexes indexes;
  for (const std::string& name : listing.dcp_indexes) {
    const std::string head = read_file(store, name, kDcpIndexHeadBytes).value_or("");
    if (name == kDcpIndexName) indexes.save_id = dcp_index_owner(head).value_or("");
    if (!is_stock_dcp_index(head)) continue;
    if (const auto index = read_stock_index_file(store, name)) {
      indexes.stock.emplace_back(name, dcp_index_fingerprint(*index));
    }
  }
  return indexes;
}

Predecessors Predecessors::in(Store& store) {
  const Listing listing = list_checkpoint(store);
  Predecessors found{.highest_id = listing.highest_id()};
  const DcpIndexes indexes = DcpIndexes::read(store, listing);
  for (const auto& [name, fingerprint] : indexes.stock) found.stock_indexes.push_back(fingerprint);
  if (!found.stock_indexes.empty()) found.stock_data = listing.stock_data;
  found.model_file = standard_model_file(listing.others);
  found.mode = common_mode(store, listing);

  Leftovers& leftovers = found.leftovers;
  std::ranges::copy_if(listing.data_ids, std::back_inserter(leftovers.uncommitted),
                       [&](const std::string& id) {
                         return !contains(listing.manifest_ids, id) && id != indexes.save_id;
                       });
  if (!listing.manifest_ids.empty()) leftovers.last_commit = listing.manifest_ids.front();
  leftovers.is_cleanup_due = listing.has_cleanup_marker(leftovers.last_commit);
  return found;
}

}  // namespace shardkeep
