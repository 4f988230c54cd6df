// The proof that boxes tile a region: that they hold each of its elements exactly once.
//
// Each function throws ErrorCode::Unsupported if the work or the result is past its limit.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

/// A part of the region that no box holds, or that several do.
struct TilingFault {
  enum class Kind : std::uint8_t { Gap, Overlap };
  Kind kind;
  Box where;
};

/// The first fault, or nothing if the boxes tile the region. They must lie within it.
std::optional<TilingFault> find_tiling_fault(const Box& region, std::span<const Box> boxes);

/// All the faults.
std::vector<TilingFault> find_tiling_faults(const Box& region, std::span<const Box> boxes);

/// Limits the faults of all tensors together, as a short index can give many tensors one layout.
void require_few_tiling_faults(std::int64_t count);

}  // namespace shardkeep
