// One item of a stock DCP data file: the torch.save of one chunk or value, perhaps compressed.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "manifest/placement.h"

namespace shardkeep {

/// The parts of an item that tell what it holds: all of it, or its head and its tail.
std::vector<Extent> item_windows(const Placement& item);

/// What an unopened item turns out to be, from the bytes of its windows. An item that is seen
/// whole is also verified. Throws unless it can give the elements of `box` as `dtype`.
Placement open_item(const Placement& item, const std::vector<std::string>& windows, const Box& box,
                    const DType& dtype);

/// The same for a whole item that is in memory and not compressed. Offsets are within it.
Placement open_item(std::string_view item, const Box& box, const DType& dtype);

}  // namespace shardkeep
