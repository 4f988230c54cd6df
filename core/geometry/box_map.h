// Box maps: which elements of one tensor are which elements of another.
//
// A box map is a nest of loops. Each loop steps along one axis of the source and one axis of the
// result. That is enough to shift, transpose, interleave and reshape a box. For example, this map
// puts the 3 rows of a 3 x 4 source into rows 1, 3 and 5 of a result:
//
//     source origin (0, 0), result origin (1, 0)
//     3 times: 1 along the source's axis 0, and 2 along the result's axis 0
//     4 times: 1 along the source's axis 1, and 1 along the result's axis 1
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "geometry/view.h"

namespace shardkeep {

/// One of the two tensors that a BoxMap relates.
enum class Side : std::uint8_t { Source, Result };

/// Pairs some elements of a source with as many of a result, one to one. It is never empty.
struct BoxMap {
  /// How far one turn of a loop moves, in elements. The distance is positive.
  struct Step {
    std::size_t axis = 0;
    std::int64_t distance = 1;

    auto operator<=>(const Step&) const = default;
  };
  struct Loop {
    /// At least 2.
    std::int64_t count = 0;
    Step source = {};
    Step result = {};

    [[nodiscard]] const Step& on(Side side) const { return side == Side::Source ? source : result; }
    auto operator<=>(const Loop&) const = default;
  };

  /// The position of the first element on each side.
  Dims source_origin = {};
  Dims result_origin = {};
  std::vector<Loop> loops = {};

  /// Pairs each element of a shape, which must have some, with itself.
  static BoxMap identity(const Dims& shape);

  [[nodiscard]] std::int64_t elements() const;
  /// The smallest box that has all elements of one side.
  [[nodiscard]] Box bounds(Side side) const;

  auto operator<=>(const BoxMap&) const = default;
};

/// The few maps that together pair just those elements which lie within `box` on one side.
std::vector<BoxMap> clip(const BoxMap& map, Side side, const Box& box);

/// The maps that pair the same elements, once the result has been given a new shape with the same
/// row-major order. There are only a few, unless the new axes cut across the old ones.
std::vector<BoxMap> reshape_result(const BoxMap& map, const Dims& old_shape, const Dims& new_shape);

/// One side of a map, as a view that has an axis for each loop. `view` must contain that side.
View view_by_loops(const BoxMap& map, Side side, const View& view);

/// Copies the paired elements, casting if the dtypes differ. Each view must contain its side.
void copy_mapped(const BoxMap& map, const View& source, const View& result);

/// Sets the elements of the result's side to zero. The view must contain that side.
void fill_with_zeros(const BoxMap& map, const View& result);

/// The memory of `result`, as a view in the coordinates of the source. Filling that view carries
/// out the map. Nothing if the source's side is no plain box. `result` must contain its side.
std::optional<View> as_view_of_source(const BoxMap& map, const View& result);

}  // namespace shardkeep
