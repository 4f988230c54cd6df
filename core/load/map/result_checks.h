// Checks a matched tree for what only mapped and quantized tensors can get wrong. Pure.
#pragma once

#include <vector>

#include "load/match/match.h"

namespace shardkeep {

/// Throws if a layout map keeps a part of a tensor that is not filled in place, and so has no
/// values to keep.
void require_kept_in_place(const Manifest& manifest, const State& target,
                           const std::vector<ResultNode>& result);

/// Throws if a tensor of the caller's is to get quantized elements, and nothing gets their scales.
void require_scales_loaded(const Manifest& manifest, const std::vector<ResultNode>& result);

/// Throws that a kept part of the tensor `key` has no values.
[[noreturn]] void fail_for_kept_part(const std::string& key);
/// Throws that the quantized array would be parted from its scales.
[[noreturn]] void fail_for_lost_scales(const Manifest& manifest, int array);

}  // namespace shardkeep
