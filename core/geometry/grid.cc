#include "geometry/grid.h"

#include <set>

namespace shardkeep {

std::vector<Box> grid_cells(const Dims& shape, const std::vector<Dims>& cuts) {
  std::size_t count = 1;
  for (const Dims& starts : cuts) count *= starts.size();
  std::vector<Box> cells(count, Box::whole(shape));
  for (std::size_t cell = 0; cell < count; ++cell) {
    std::size_t rest = cell;
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= cuts[axis].size()) {
      const Dims& starts = cuts[axis];
      const std::size_t i = rest % starts.size();
      cells[cell].offsets[axis] = starts[i];
      cells[cell].sizes[axis] = (i + 1 < starts.size() ? starts[i + 1] : shape[axis]) - starts[i];
    }
  }
  return cells;
}

std::optional<std::vector<Dims>> find_grid(const Dims& shape, const std::vector<Box>& pieces) {
  if (pieces.empty()) return std::nullopt;
  std::vector<Dims> cuts;
  std::size_t cells = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::set<std::int64_t> starts;
    for (const Box& piece : pieces) starts.insert(piece.offsets[axis]);
    cells *= starts.size();
    if (cells > pieces.size()) return std::nullopt;
    cuts.emplace_back(starts.begin(), starts.end());
  }
  if (grid_cells(shape, cuts) != pieces) return std::nullopt;
  return cuts;
}

}  // namespace shardkeep
