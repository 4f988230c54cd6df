// Reads a file of unknown size within a limit.
#include "formats/whole_files.h"

#include <algorithm>

#include "base/budget.h"

namespace shardkeep {
namespace {

/// Reads a file that may have `limit` bytes. `what` names the limit.
std::optional<std::string> read_whole(Store& store, const std::string& name, std::int64_t limit,
                                      const char* what) {
  // A file of the usual size is opened only once.
  const std::int64_t usual = std::min(limit, limits::kUnmeasuredBytes);
  if (auto text = read_file(store, name, usual); !text || std::ssize(*text) < usual) return text;
  if (const auto file = open_if_present(store, name)) require_within(file->size(), limit, what);
  return read_file(store, name, limit);
}

}  // namespace

std::optional<std::string> read_manifest_file(Store& store, const std::string& id) {
  return read_whole(store, manifest_name(id), limits::kManifestBytes, "bytes in a manifest");
}

std::optional<std::string> read_stock_index_file(Store& store, const std::string& name) {
  return read_whole(store, name, limits::kPickleBytes, "bytes in an index of stock DCP");
}

std::optional<std::string> read_json_index_file(Store& store, const std::string& name) {
  return read_whole(store, name, limits::kJsonIndexBytes, "bytes in a JSON index");
}

bool is_half_written(const Store& store, const Listing& listing, const std::string& id) {
  return store.traits().writes_in_place() && listing.has_cleanup_marker(id);
}

}  // namespace shardkeep
