// The files that are read whole. One that is past its limit is refused, and never taken for torn.
#pragma once

#include <optional>
#include <string>

#include "manifest/file_names.h"
#include "store/store.h"

namespace shardkeep {

// Each returns nothing if there is no such file.
std::optional<std::string> read_manifest_file(Store& store, const std::string& id);
std::optional<std::string> read_stock_index_file(Store& store, const std::string& name);
/// Such as model.safetensors.index.json.
std::optional<std::string> read_json_index_file(Store& store, const std::string& name);

/// Whether an invalid manifest is just that of a save which was killed as it wrote it, and not
/// damaged. Only some mounts let that happen, and there the save's marker proves it.
bool is_half_written(const Store& store, const Listing& listing, const std::string& id);

}  // namespace shardkeep
