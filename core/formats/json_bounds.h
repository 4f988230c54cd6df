// The limits on any JSON that a checkpoint holds.
#pragma once

#include <string_view>

namespace shardkeep {

/// Returns `text`, after a check that allocates nothing. Throws ErrorCode::Unsupported if the JSON
/// nests too deeply or has too many values. Call it before parsing, as parsed JSON takes many times
/// the memory of its text, and is copied by recursion.
std::string_view bounded_json(std::string_view text);

}  // namespace shardkeep
