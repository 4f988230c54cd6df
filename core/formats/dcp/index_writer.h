// .metadata: the pickle through which stock DCP reads a checkpoint.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/native/data_file.h"
#include "manifest/manifest.h"

namespace shardkeep {

struct DcpIndex {
  std::string pickle;
  /// Where it says that the items lie. Empty for a stub.
  PlacedItems placed;
};

/// Above `max_pieces` it is a stub, whose unpickling fails with an explanation.
DcpIndex build_dcp_index(const Manifest& manifest,
                         std::int64_t max_pieces = limits::kDcpIndexPieces);

/// An index of any size that gives no places.
std::string describe_for_dcp(const Manifest& manifest);

/// How much of an index the next two functions need.
inline constexpr std::int64_t kDcpIndexHeadBytes = 64;

/// The id of the save that wrote this index, if shardkeep did.
std::optional<std::string> dcp_index_owner(std::string_view head);

bool is_stock_dcp_index(std::string_view head);

/// How a manifest remembers an index that it replaced.
std::string dcp_index_fingerprint(std::string_view index);

/// Whether the stock index with this fingerprint lay in the directory before `manifest` was saved.
bool is_replaced_index(const Manifest& manifest, const std::string& fingerprint);

}  // namespace shardkeep
