#include "save/plan/chunk_grid.h"

#include <algorithm>

#include "base/bytes.h"

namespace shardkeep {
namespace {

/// Returns the number of cells of a grid, or `most` + 1 if there are more than `most`.
std::int64_t count_cells(const Dims& chunks, std::int64_t most) {
  std::int64_t cells = 1;
  for (const std::int64_t count : chunks) {
    if (count > most / cells) return most + 1;
    cells *= count;
  }
  return cells;
}

/// Returns the cell that a pattern stands for, or kNone if the pattern does not fit the grid.
std::int64_t cell_of(const BoxPattern& pattern, const AxisShares& shares, const Dims& chunks) {
  if (pattern.size() != chunks.size()) return kNone;
  std::int64_t cell = 0;
  for (std::size_t axis = 0; axis < chunks.size(); ++axis) {
    const AxisShare& share = shares.at(pattern[axis]);
    if (share.chunks != chunks[axis]) return kNone;
    cell = (cell * share.chunks) + share.first;
  }
  return cell;
}

}  // namespace

std::optional<ChunkGrid> ChunkGrid::of(const std::vector<HeldPatterns>& held, int world_size,
                                       const std::function<int(Ranks)>& holder_set_of) {
  const auto example = std::ranges::find_if(held, [](auto& one) { return !one.patterns->empty(); });
  if (example == held.end()) return std::nullopt;
  ChunkGrid grid;
  for (const int share : example->patterns->front()) {
    grid.chunks_.push_back(example->shares->at(share).chunks);
  }
  // A grid with more cells than the ranks can hold would only take memory.
  const std::int64_t most_cells = world_size * std::ssize(*example->patterns);
  if (std::ranges::count(grid.chunks_, 0) > 0) return std::nullopt;
  const std::int64_t cells = count_cells(grid.chunks_, most_cells);
  if (cells > most_cells) return std::nullopt;

  std::vector<Ranks> ranks_by_cell(cells);
  for (const HeldPatterns& one : held) {
    Dims own;
    for (const BoxPattern& pattern : *one.patterns) {
      own.push_back(cell_of(pattern, *one.shares, grid.chunks_));
    }
    if (std::ranges::count(own, kNone) > 0) {
      grid.misfits_.push_back(one);
      continue;
    }
    for (const std::int64_t cell : own) ranks_by_cell.at(cell).push_back(one.rank);
  }
  if (2 * grid.misfits_.size() > held.size()) return std::nullopt;
  for (Ranks& ranks : ranks_by_cell) {
    std::ranges::sort(ranks);
    grid.holders_.push_back(ranks.empty() ? kNone : holder_set_of(std::move(ranks)));
  }
  return grid;
}

std::optional<Layout> ChunkGrid::layout_for(const Dims& shape) const {
  if (shape.size() != chunks_.size() || std::ranges::count(shape, 0) > 0) return std::nullopt;
  for (const HeldPatterns& misfit : misfits_) {
    if (!expand_boxes(*misfit.patterns, *misfit.shares, shape).empty()) return std::nullopt;
  }
  // The last chunks of an axis may be empty. `used` is the box of the cells that are not.
  std::vector<RunList> cuts(shape.size());
  Box used = Box::whole(chunks_);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t full = ceil_div(shape[axis], chunks_[axis]);
    used.sizes[axis] = ceil_div(shape[axis], full);
    cuts[axis].append_run(0, full, static_cast<int>(used.sizes[axis]));
  }
  Layout layout{.shape = shape, .pieces = Pieces::grid(shape, std::move(cuts)), .holders = {}};
  if (shape.empty() || std::equal(chunks_.begin() + 1, chunks_.end(), used.sizes.begin() + 1)) {
    layout.holders = holders_.prefix(layout.pieces.size());
  } else {
    std::vector<RunList> every_cell(shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      every_cell[axis].append_run(0, 1, static_cast<int>(chunks_[axis]));
    }
    for (const int cell : Pieces::grid(chunks_, std::move(every_cell)).within(used)) {
      layout.holders.push_back(holders_[cell]);
    }
  }
  const auto has_unheld_cell = [](const RunList::Run& run) {
    return std::min(run.first, run.last()) == kNone;
  };
  if (std::ranges::any_of(layout.holders.runs(), has_unheld_cell)) return std::nullopt;
  return layout;
}

}  // namespace shardkeep
