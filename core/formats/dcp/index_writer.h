// Writes .metadata, the pickle through which stock DCP reads a native checkpoint, and tells such an
// index from one that stock DCP wrote.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/native/data_file.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// The .metadata of a native checkpoint.
struct DcpIndex {
  std::string pickle;
  /// Where the pickle says that the items lie. Empty for a stub.
  PlacedItems placed;
};

/// Builds the index from a plan, so it needs no data file. Above `max_pieces` the result is a stub,
/// whose unpickling fails with an explanation.
DcpIndex build_dcp_index(const Manifest& manifest,
                         std::int64_t max_pieces = limits::kDcpIndexPieces);

/// An index for a user's planner to look at. It lists all entries, however many, but no files.
std::string describe_for_dcp(const Manifest& manifest);

/// How much of an index's start dcp_index_owner() and is_stock_dcp_index() need.
inline constexpr std::int64_t kDcpIndexHeadBytes = 64;

/// The id of the save that wrote this index, if shardkeep did.
std::optional<std::string> dcp_index_owner(std::string_view head);

/// Whether stock DCP wrote this index.
bool is_stock_dcp_index(std::string_view head);

/// The text by which Manifest::replaces identifies a stock index.
std::string dcp_index_fingerprint(std::string_view index);

/// Whether the stock index with this fingerprint lay in the directory before `manifest` was saved.
bool is_replaced_index(const Manifest& manifest, const std::string& fingerprint);

}  // namespace shardkeep
