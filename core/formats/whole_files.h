// Reads the files that are needed whole: manifests and indexes.
//
// Each function returns nothing if there is no such file. One that is past its limit throws
// ErrorCode::Unsupported, so that it is never cut short and then taken for damaged.
#pragma once

#include <optional>
#include <string>

#include "manifest/file_names.h"
#include "store/store.h"

namespace shardkeep {

std::optional<std::string> read_manifest_file(Store& store, const std::string& id);
std::optional<std::string> read_stock_index_file(Store& store, const std::string& name);
/// For an index such as model.safetensors.index.json.
std::optional<std::string> read_json_index_file(Store& store, const std::string& name);

/// Whether the invalid manifest `id` is merely that of a save which was killed as it wrote it, and
/// not damaged. Only mounts that cannot rename let that happen, and the cleanup marker proves it.
bool is_half_written(const Store& store, const Listing& listing, const std::string& id);

}  // namespace shardkeep
