#include "store/parts.h"

#include <algorithm>

namespace shardkeep {

Parts Parts::of(const FilePlan& plan) {
  if (plan.memory == 0) return {1, plan.bytes, 1};
  // Two parts are in memory at least, and rounding their number down makes them up to half as
  // large again.
  const std::int64_t wanted = std::min(
      std::clamp(plan.bytes / limits::kUsualParts, limits::kUsualPartBytes, limits::kPieceBytes),
      plan.memory / 3);
  const std::int64_t count = std::clamp<std::int64_t>(
      plan.bytes / std::max(wanted, limits::kSmallestPartBytes), 1, limits::kParts);
  const std::int64_t bytes = ceil_div(plan.bytes, count);
  if (count == 1) return {1, bytes, 1};
  return {count, bytes,
          std::clamp<std::int64_t>(plan.memory / 2 / bytes, 1,
                                   std::min(ceil_div(count, 2), limits::kPartsAtOnce))};
}

}  // namespace shardkeep
