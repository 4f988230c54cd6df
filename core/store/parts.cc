// Chooses the size of an upload's parts, within the clouds' limits and the caller's memory.
#include "store/parts.h"

#include <algorithm>

namespace shardkeep {

Parts Parts::of(const FilePlan& plan) {
  if (plan.memory == 0) return {.bytes = plan.bytes};
  // A part aims at a third of the memory: at least two are held at once, and rounding their number
  // down makes each up to half as large again.
  const std::int64_t wanted = std::min(
      std::clamp(plan.bytes / limits::kUsualParts, limits::kUsualPartBytes, limits::kPieceBytes),
      plan.memory / 3);
  std::int64_t count = std::clamp<std::int64_t>(
      plan.bytes / std::max(wanted, limits::kSmallestPartBytes), 1, limits::kParts);
  // Parts are uploaded in batches. A few more parts, each a little smaller, may fill every batch.
  const std::int64_t for_full_batches =
      round_up(std::max(count, ceil_div(plan.bytes * 2 * limits::kPartsAtOnce, plan.memory)),
               limits::kPartsAtOnce);
  if (count > limits::kPartsAtOnce && for_full_batches <= limits::kParts &&
      plan.bytes / for_full_batches >= limits::kSmallestPartBytes) {
    count = for_full_batches;
  }
  const std::int64_t bytes = ceil_div(plan.bytes, count);
  if (count == 1) return {.bytes = bytes};
  return {.count = count,
          .bytes = bytes,
          .batch = std::clamp<std::int64_t>(plan.memory / 2 / bytes, 1,
                                            std::min(ceil_div(count, 2), limits::kPartsAtOnce))};
}

}  // namespace shardkeep
