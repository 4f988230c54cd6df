#include "geometry/tiling.h"

#include <algorithm>

namespace shardkeep {
namespace {

// Cuts `cell` along `axis` at every edge of a box. Each box then either spans a slab or misses
// it, which leaves the same question for each slab with one axis fewer.
std::optional<TilingFault> sweep(Box& cell, std::size_t axis, std::vector<const Box*> boxes) {
  if (boxes.empty()) return TilingFault{TilingFault::Kind::Gap, cell};
  if (axis == cell.axes()) {
    if (boxes.size() == 1) return std::nullopt;
    return TilingFault{TilingFault::Kind::Overlap, cell};
  }
  std::ranges::sort(boxes, {}, [axis](const Box* box) { return box->offsets[axis]; });
  const std::int64_t first = cell.offsets[axis];
  const std::int64_t last = cell.end(axis);
  std::vector<const Box*> spanning;
  auto upcoming = boxes.begin();
  for (std::int64_t start = first; start < last; start = cell.end(axis)) {
    std::erase_if(spanning, [&](const Box* box) { return box->end(axis) <= start; });
    while (upcoming != boxes.end() && (*upcoming)->offsets[axis] <= start) {
      spanning.push_back(*upcoming++);
    }
    std::int64_t stop = upcoming == boxes.end() ? last : (*upcoming)->offsets[axis];
    for (const Box* box : spanning) stop = std::min(stop, box->end(axis));
    cell.offsets[axis] = start;
    cell.sizes[axis] = stop - start;
    if (auto fault = sweep(cell, axis + 1, spanning)) return fault;
  }
  cell.offsets[axis] = first;
  cell.sizes[axis] = last - first;
  return std::nullopt;
}

}  // namespace

std::optional<TilingFault> find_tiling_fault(const Box& region, std::span<const Box> boxes) {
  if (region.empty()) return std::nullopt;
  std::vector<const Box*> filled;
  for (const Box& box : boxes) {
    if (!box.empty()) filled.push_back(&box);
  }
  Box cell = region;
  return sweep(cell, 0, std::move(filled));
}

}  // namespace shardkeep
