// The JSON files of an Orbax checkpoint.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

namespace shardkeep {

using OrbaxJson = nlohmann::json;

/// Parses `text`, and gives it to `read`. Throws ErrorCode::Damaged if the text is no JSON, or if
/// `read` finds a field missing or of another type.
void read_json(const std::string& text, const std::function<void(const OrbaxJson&)>& read);

/// The pickle of what Python's json module makes of this JSON.
std::string pickle_json(const OrbaxJson& json);

}  // namespace shardkeep
