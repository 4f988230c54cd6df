// Finds gaps and overlaps with a sweep line, which recurses over the axes.
#include "geometry/tiling.h"

#include <algorithm>
#include <functional>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

/// Takes a fault, and returns whether to look for more.
using Report = std::function<bool(TilingFault)>;

/// Cuts `cell` along `axis` at every edge of a box. Each box then either spans a slab or misses
/// it, which leaves the same question for each slab with one axis fewer. Returns false once
/// `report` has asked to stop.
bool sweep(Box& cell, std::size_t axis, std::vector<const Box*> boxes, const Report& report,
           Budget& steps) {
  steps.spend(std::ssize(boxes) + 1);
  if (boxes.empty()) return report({.kind = TilingFault::Kind::Gap, .where = cell});
  if (axis == cell.axes())
    return boxes.size() == 1 || report({.kind = TilingFault::Kind::Overlap, .where = cell});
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
    if (!sweep(cell, axis + 1, spanning, report, steps)) return false;
  }
  cell.offsets[axis] = first;
  cell.sizes[axis] = last - first;
  return true;
}

void sweep(Box region, std::span<const Box> boxes, const Report& report) {
  if (region.empty()) return;
  std::vector<const Box*> filled;
  for (const Box& box : boxes) {
    if (!box.empty()) filled.push_back(&box);
  }
  Budget steps(limits::kTilingSteps, "steps to prove that the pieces of a tensor fill it");
  sweep(region, 0, std::move(filled), report, steps);
}

}  // namespace

std::optional<TilingFault> find_tiling_fault(const Box& region, std::span<const Box> boxes) {
  std::optional<TilingFault> first;
  sweep(region, boxes, [&](TilingFault fault) {
    first = std::move(fault);
    return false;
  });
  return first;
}

void require_few_tiling_faults(std::int64_t count) {
  require_within(count, limits::kTilingFaults, "gaps and overlaps");
}

std::vector<TilingFault> find_tiling_faults(const Box& region, std::span<const Box> boxes) {
  std::vector<TilingFault> faults;
  sweep(region, boxes, [&](TilingFault fault) {
    faults.push_back(std::move(fault));
    require_few_tiling_faults(std::ssize(faults));
    return true;
  });
  return faults;
}

}  // namespace shardkeep
