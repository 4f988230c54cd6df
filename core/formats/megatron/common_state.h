// Megatron's common state: all of a checkpoint that is not sharded, such as the iteration and the
// arguments. Up to version 0.16 it is the file common.pt. Later it is one value within the DCP
// checkpoint.
#pragma once

#include <string>

#include "formats/format_table.h"

namespace shardkeep {

inline constexpr const char* kTorchDistBackend = "torch_dist";

/// The format that Megatron's metadata.json names. "" if the directory has no such file.
std::string read_megatron_backend(Store& store, const Listing& listing);

/// Reads the header of the common state of a checkpoint of stock DCP whose backend is torch_dist.
/// The result can travel to other ranks. It is "" if there is no common state, or not on this host.
std::string read_common_state(Store& store, const Manifest& stock);

/// Makes the manifest Megatron's, and adds the keys of its common state at the top level, where
/// Megatron's own load has them. No I/O.
Manifest with_common_state(Manifest stock, const std::string& header);

}  // namespace shardkeep
