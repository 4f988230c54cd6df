// `shardkeep average` and shardkeep.average(): a conversion whose tensors are the weighted mean of
// several checkpoints'.
#pragma once

#include <vector>

#include "tools/convert/convert.h"

namespace shardkeep {

/// Streams the mean of the sources to the destination. Each source is the stores of one checkpoint,
/// and `weights` has a number for each, or is empty for equal ones.
///
/// The sources must have the same tensors once `options` are applied, which is checked before
/// anything is written. Floating-point tensors are summed in float64, and rounded once. Optimizers
/// are left out, and anything else is the last source's.
Conversion average(const ToolContext& context, const std::vector<Stores>& sources,
                   std::vector<double> weights, const Destination& destination,
                   const ConvertOptions& options);

}  // namespace shardkeep
