#include "geometry/box_map.h"

#include <algorithm>
#include <functional>

#include "base/budget.h"
#include "base/bytes.h"

namespace shardkeep {
namespace {

using Loop = BoxMap::Loop;

/// The map with only the turns [begin, end) of one loop.
BoxMap with_turns(BoxMap map, std::size_t position, std::int64_t begin, std::int64_t end) {
  Loop& loop = map.loops[position];
  map.source_origin[loop.source.axis] += begin * loop.source.distance;
  map.result_origin[loop.result.axis] += begin * loop.result.distance;
  loop.count = end - begin;
  std::erase_if(map.loops, [](const Loop& one) { return one.count == 1; });
  return map;
}

/// Some loops that move along one axis.
struct Nest {
  /// The position and the distance of the one with the longest step. No loop means a distance of 0.
  std::size_t outermost = 0;
  std::int64_t distance = 0;
  /// How far the others together lead from their first element.
  std::int64_t inner_reach = 0;
  /// The same for all.
  std::int64_t reach = 0;
};

Nest nest_of(const BoxMap& map, Side side,
             const std::function<bool(const BoxMap::Step&)>& belongs) {
  Nest nest;
  for (std::size_t i = 0; i < map.loops.size(); ++i) {
    const BoxMap::Step& step = map.loops[i].on(side);
    if (!belongs(step)) continue;
    nest.reach += (map.loops[i].count - 1) * step.distance;
    if (step.distance <= nest.distance) continue;
    nest.outermost = i;
    nest.distance = step.distance;
  }
  if (nest.distance > 0)
    nest.inner_reach = nest.reach - ((map.loops[nest.outermost].count - 1) * nest.distance);
  return nest;
}

/// Finds an axis on which the map sticks out of the box, and cuts its outermost loop: the turns
/// that lie wholly inside stay together, and each that lies across an edge is cut further.
void clip_into(const BoxMap& map, Side side, const Box& box, std::vector<BoxMap>& out) {
  const Box bounds = map.bounds(side);
  if (box.contains(bounds)) {
    out.push_back(map);
    return;
  }
  if (!intersect(bounds, box)) return;
  std::size_t axis = 0;
  while (bounds.offsets[axis] >= box.offsets[axis] && bounds.end(axis) <= box.end(axis)) ++axis;
  const Nest nest = nest_of(map, side, [&](const auto& step) { return step.axis == axis; });
  // The first turn that starts at `position` or beyond it.
  const auto turn_at = [&](std::int64_t position) {
    const std::int64_t ahead = std::max<std::int64_t>(position - bounds.offsets[axis], 0);
    return std::min(ceil_div(ahead, nest.distance), map.loops[nest.outermost].count);
  };
  const std::int64_t first_inside = turn_at(box.offsets[axis]);
  const std::int64_t end_inside = turn_at(box.end(axis) - nest.inner_reach);
  const std::int64_t end = turn_at(box.end(axis));
  for (std::int64_t turn = turn_at(box.offsets[axis] - nest.inner_reach); turn < end;) {
    const std::int64_t next = turn == first_inside ? std::max(end_inside, turn + 1) : turn + 1;
    clip_into(with_turns(map, nest.outermost, turn, next), side, box, out);
    turn = next;
  }
}

/// Turns the result's last axis into two, if no loop of the map runs from one row into the next.
BoxMap with_rows(BoxMap map, std::int64_t row_length) {
  const std::size_t axis = map.result_origin.size() - 1;
  map.result_origin.push_back(map.result_origin[axis] % row_length);
  map.result_origin[axis] /= row_length;
  for (Loop& loop : map.loops) {
    if (loop.result.axis != axis) continue;
    if (loop.result.distance % row_length == 0) {
      loop.result.distance /= row_length;
    } else {
      ++loop.result.axis;
    }
  }
  return map;
}

/// Turns the result's last axis into two, of which the second has `row_length` elements. A loop
/// that runs from one row into the next becomes a loop over rows and a loop within a row.
void cut_into_rows(BoxMap map, std::int64_t row_length, std::vector<BoxMap>& out) {
  const std::size_t axis = map.result_origin.size() - 1;
  const std::int64_t column = map.result_origin[axis] % row_length;
  const Nest nest = nest_of(map, Side::Result, [&](const auto& step) {
    return step.axis == axis && step.distance % row_length != 0;
  });
  if (nest.distance == 0 || column + nest.reach < row_length) {
    out.push_back(with_rows(std::move(map), row_length));
    require_within(std::ssize(out), limits::kMappedParts, "parts in a mapped tensor");
    return;
  }
  const Loop loop = map.loops[nest.outermost];
  const std::int64_t per_row = row_length / nest.distance;
  const bool is_in_step = row_length % nest.distance == 0 &&
                          (column % nest.distance) + nest.inner_reach < nest.distance;
  std::int64_t cut = loop.count / 2;
  if (is_in_step) {
    const std::int64_t phase = column / nest.distance;
    cut = phase > 0 ? per_row - phase : loop.count - (loop.count % per_row);
  }
  if (cut < loop.count) {
    cut_into_rows(with_turns(map, nest.outermost, 0, cut), row_length, out);
    cut_into_rows(with_turns(map, nest.outermost, cut, loop.count), row_length, out);
    return;
  }
  map.loops[nest.outermost].count = per_row;
  map.loops.push_back({.count = loop.count / per_row,
                       .source = {loop.source.axis, loop.source.distance * per_row},
                       .result = {axis, row_length}});
  cut_into_rows(std::move(map), row_length, out);
}

/// Orders the loops as the result's elements lie, and joins each pair that acts as one loop.
void normalize(std::vector<Loop>& loops) {
  std::ranges::sort(loops, {}, [](const Loop& loop) {
    return std::pair(loop.result.axis, -loop.result.distance);
  });
  for (std::size_t i = loops.size(); i-- > 1;) {
    const Loop inner = loops[i];
    const auto continues = [&](Side side) {
      const BoxMap::Step& step = inner.on(side);
      return loops[i - 1].on(side) == BoxMap::Step{step.axis, step.distance * inner.count};
    };
    if (!continues(Side::Source) || !continues(Side::Result)) continue;
    loops[i].count *= loops[i - 1].count;
    loops.erase(loops.begin() + static_cast<std::ptrdiff_t>(i - 1));
  }
}

}  // namespace

BoxMap BoxMap::identity(const Dims& shape) {
  BoxMap map{.source_origin = Dims(shape.size()), .result_origin = Dims(shape.size())};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    map.loops.push_back({.count = shape[axis], .source = {axis, 1}, .result = {axis, 1}});
  }
  return map;
}

std::int64_t BoxMap::elements() const {
  std::int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.count;
  return count;
}

Box BoxMap::bounds(Side side) const {
  const Dims& origin = side == Side::Source ? source_origin : result_origin;
  Box box{.offsets = origin, .sizes = Dims(origin.size(), 1)};
  for (const Loop& loop : loops) {
    box.sizes[loop.on(side).axis] += (loop.count - 1) * loop.on(side).distance;
  }
  return box;
}

std::vector<BoxMap> clip(const BoxMap& map, Side side, const Box& box) {
  std::vector<BoxMap> clipped;
  if (!box.empty()) clip_into(map, side, box, clipped);
  return clipped;
}

std::vector<BoxMap> reshape_result(const BoxMap& map, const Dims& old_shape,
                                   const Dims& new_shape) {
  // The result is flattened to one axis, off which the new axes are then split in turn.
  BoxMap flat = map;
  flat.result_origin = {0};
  std::int64_t stride = 1;
  for (std::size_t axis = old_shape.size(); axis-- > 0; stride *= old_shape[axis]) {
    flat.result_origin[0] += map.result_origin[axis] * stride;
    for (std::size_t i = 0; i < map.loops.size(); ++i) {
      const BoxMap::Step& step = map.loops[i].result;
      if (step.axis == axis) flat.loops[i].result = {.axis = 0, .distance = step.distance * stride};
    }
  }
  std::vector<BoxMap> maps{std::move(flat)};
  for (std::size_t axis = 0; axis + 1 < new_shape.size(); ++axis) {
    stride /= new_shape[axis];
    std::vector<BoxMap> split_off;
    for (BoxMap& one : maps) cut_into_rows(std::move(one), stride, split_off);
    maps = std::move(split_off);
  }
  for (BoxMap& one : maps) {
    one.result_origin.resize(new_shape.size());
    normalize(one.loops);
  }
  return maps;
}

View view_by_loops(const BoxMap& map, Side side, const View& view) {
  View looped{.box = {},
              .dtype = view.dtype,
              .data = view.address_of(side == Side::Source ? map.source_origin : map.result_origin),
              .strides = {}};
  for (const Loop& loop : map.loops) {
    looped.box.offsets.push_back(0);
    looped.box.sizes.push_back(loop.count);
    looped.strides.push_back(view.strides[loop.on(side).axis] * loop.on(side).distance);
  }
  return looped;
}

void copy_mapped(const BoxMap& map, const View& source, const View& result) {
  const View from = view_by_loops(map, Side::Source, source);
  copy_box(from, view_by_loops(map, Side::Result, result), from.box);
}

void fill_with_zeros(const BoxMap& map, const View& result) {
  std::vector<std::byte> zero(result.dtype->size);
  const View to = view_by_loops(map, Side::Result, result);
  copy_box({.box = to.box, .dtype = to.dtype, .data = zero.data(), .strides = Dims(to.box.axes())},
           to, to.box);
}

std::optional<View> as_view_of_source(const BoxMap& map, const View& result) {
  const View looped = view_by_loops(map, Side::Result, result);
  View view{.box = map.bounds(Side::Source),
            .dtype = result.dtype,
            .data = looped.data,
            .strides = Dims(map.source_origin.size(), result.dtype->size)};
  for (std::size_t i = 0; i < map.loops.size(); ++i) {
    const Loop& loop = map.loops[i];
    if (view.box.sizes[loop.source.axis] != loop.count) return std::nullopt;
    view.strides[loop.source.axis] = looped.strides[i];
  }
  return view;
}

}  // namespace shardkeep
