// Compact forms for the messages of many ranks, which are mostly alike.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardkeep {

/// Some ranks, each with its message.
using Bundle = std::vector<std::pair<int, std::string>>;

/// Each message is stored as its differences from the one before.
std::string pack_bundle(const Bundle& bundle);
Bundle unpack_bundle(std::string_view packed);

/// Each distinct reply is stored once, and the ranks that get it as periodic runs.
std::string pack_replies(const std::vector<std::string>& replies);
std::string unpack_reply(std::string_view packed, int rank);

}  // namespace shardkeep
