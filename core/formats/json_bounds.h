#pragma once

#include <string_view>

namespace shardkeep {

/// Parsed JSON takes many times the memory of its text, and is copied by recursion. So this comes
/// first: it throws if the text nests too deeply or has too many values, and allocates nothing.
std::string_view bounded_json(std::string_view text);

}  // namespace shardkeep
