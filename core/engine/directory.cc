#include "engine/directory.h"

#include <algorithm>
#include <unordered_map>

#include "base/limits.h"
#include "format/dcp_index.h"
#include "format/manifest_json.h"
#include "format/whole_files.h"

namespace shardkeep {

std::vector<int> elect_leaders(const std::vector<std::string>& identities) {
  std::unordered_map<std::string, int> first_with;
  std::vector<int> leaders;
  for (const std::string& identity : identities) {
    const auto rank = static_cast<int>(leaders.size());
    leaders.push_back(identity.empty() ? rank : first_with.emplace(identity, rank).first->second);
  }
  return leaders;
}

Leadership Leadership::elect(Session& session, Store& store) {
  std::vector<int> leaders;
  Leadership own = session.route(store.identity(), [&](const auto& identities) {
    leaders = elect_leaders(identities);
    const bool is_united = std::ranges::max(leaders) == 0;
    std::vector<Leadership> all;
    all.reserve(leaders.size());
    for (const int leader : leaders) all.push_back({leader == std::ssize(all), is_united});
    return all;
  });
  own.leaders = std::move(leaders);
  return own;
}

std::optional<StoredManifest> find_newest_manifest(Store& store, const Listing& listing,
                                                   const std::string& floor) {
  for (const std::string& id : listing.manifest_ids) {
    if (id <= floor) break;
    auto text = read_manifest_file(store, id);
    if (text && is_whole_manifest(*text)) return StoredManifest{id, std::move(*text)};
  }
  return std::nullopt;
}

DcpIndexes DcpIndexes::read(Store& store, const Listing& listing) {
  DcpIndexes indexes;
  for (const std::string& name : listing.dcp_indexes) {
    const std::string head = read_file(store, name, kDcpIndexHeadBytes).value_or("");
    if (name == kDcpIndexName) indexes.owner = dcp_index_owner(head).value_or("");
    if (!is_stock_dcp_index(head)) continue;
    if (const auto index = read_stock_index_file(store, name)) {
      indexes.stock.emplace_back(name, dcp_index_fingerprint(*index));
    }
  }
  return indexes;
}

Predecessors Predecessors::in(Store& store) {
  const Listing listing = list_checkpoint(store);
  Predecessors found{listing.highest_id(), {}, {}};
  for (const auto& [name, fingerprint] : DcpIndexes::read(store, listing).stock)
    found.stock_indexes.push_back(fingerprint);
  if (!found.stock_indexes.empty()) found.stock_data = listing.stock_data;
  return found;
}

}  // namespace shardkeep
