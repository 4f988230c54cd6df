// Looks into one item of a stock DCP data file: the torch.save of one chunk, perhaps compressed.
// The index does not say where in its item the elements lie, or whether they are plain ones.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "manifest/placement.h"

namespace shardkeep {

/// The "windows" to read for open_item(): all of a small or compressed item, or else its two ends.
std::vector<Extent> item_windows(const Placement& item);

/// Finds what an unopened item holds, from the bytes of its windows. An item that is seen whole is
/// also verified. Throws ErrorCode::Damaged unless it can give the elements of `box` as `dtype`.
Placement open_item(const Placement& item, const std::vector<std::string>& windows, const Box& box,
                    const DType& dtype);

/// The same for a whole item that is in memory and not compressed. Offsets are within it.
Placement open_item(std::string_view item, const Box& box, const DType& dtype);

}  // namespace shardkeep
