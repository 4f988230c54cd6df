#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

struct TilingFault {
  enum class Kind : std::uint8_t { Gap, Overlap };
  Kind kind;
  Box where;
};

/// Proves that `boxes`, which lie within `region`, hold each of its elements exactly once.
/// Otherwise returns the first place where they do not.
std::optional<TilingFault> find_tiling_fault(const Box& region, std::span<const Box> boxes);

/// Every place where they do not.
std::vector<TilingFault> find_tiling_faults(const Box& region, std::span<const Box> boxes);

/// For those of all tensors together, as a short index can give many tensors one layout.
void require_few_tiling_faults(std::int64_t count);

}  // namespace shardkeep
