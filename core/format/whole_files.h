// The files that are read whole. One that is past its limit is refused, and never taken for torn.
#pragma once

#include <optional>
#include <string>

#include "store/store.h"

namespace shardkeep {

// Each returns nothing if there is no such file.
std::optional<std::string> read_manifest_file(Store& store, const std::string& id);
std::optional<std::string> read_stock_index_file(Store& store, const std::string& name);
/// Such as model.safetensors.index.json.
std::optional<std::string> read_json_index_file(Store& store, const std::string& name);

}  // namespace shardkeep
