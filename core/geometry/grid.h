// Pieces that form a grid are stored as its cuts: for each axis, where the cells start.
#pragma once

#include <optional>
#include <vector>

#include "geometry/box.h"

namespace shardkeep {

/// The cells in row-major order.
std::vector<Box> grid_cells(const Dims& shape, const std::vector<Dims>& cuts);

/// The cuts whose cells are exactly `pieces`, if there are such cuts.
std::optional<std::vector<Dims>> find_grid(const Dims& shape, const std::vector<Box>& pieces);

}  // namespace shardkeep
