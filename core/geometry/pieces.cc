// Recognises a grid among boxes, and looks pieces up in either form.
#include "geometry/pieces.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

namespace shardkeep {
namespace {

/// Visits the cells of one axis in order, as a width and how many cells in a row have it.
void for_each_width(const RunList& edges, auto visit) {
  const std::vector<RunList::Run>& runs = edges.runs();
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (i > 0) visit(runs[i].first - runs[i - 1].last(), 1);
    if (runs[i].count > 1) visit(runs[i].step, runs[i].count - 1);
  }
}

}  // namespace

void Pieces::for_each_axis(int piece, auto visit) const {
  for (std::size_t axis = edges_.size(); axis-- > 0;) {
    const RunList& edges = edges_[axis];
    const int cells = edges.size() - 1;
    visit(axis, edges[piece % cells], edges[(piece % cells) + 1]);
    piece /= cells;
  }
}

Pieces Pieces::of(const Dims& shape, std::vector<Box> boxes) {
  std::vector<RunList> cuts(shape.size());
  std::size_t cells = 1;
  bool is_grid = !boxes.empty();
  // Guess the cuts from the last axis up: in a grid, boxes 0, `cells`, 2 * `cells` and so on are
  // neighbours along `axis`. Every box is then compared with its cell.
  for (std::size_t axis = shape.size(); is_grid && axis-- > 0; cells *= cuts[axis].size()) {
    std::int64_t end = 0;
    for (std::size_t i = 0; i < boxes.size() && boxes[i].offsets[axis] == end; i += cells) {
      cuts[axis].push_back(end);
      end = boxes[i].end(axis);
    }
    is_grid = end == shape[axis];
  }
  Pieces pieces;
  if (is_grid && cells == boxes.size()) {
    pieces = grid(shape, std::move(cuts));
    for (int i = 0; i < pieces.size_; ++i) {
      pieces.for_each_axis(i, [&](std::size_t axis, std::int64_t start, std::int64_t end) {
        is_grid = is_grid && boxes[i].offsets[axis] == start && boxes[i].end(axis) == end;
      });
    }
    if (is_grid) return pieces;
    pieces.edges_.clear();
  }
  for (const Box& box : boxes) {
    if (box.axes() > 0) pieces.most_rows_ = std::max(pieces.most_rows_, box.sizes.front());
  }
  pieces.size_ = static_cast<int>(boxes.size());
  pieces.boxes_ = std::move(boxes);
  return pieces;
}

Pieces Pieces::grid(const Dims& shape, std::vector<RunList> cuts) {
  Pieces pieces;
  pieces.size_ = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    pieces.size_ *= cuts[axis].size();
    cuts[axis].push_back(shape[axis]);
  }
  pieces.edges_ = std::move(cuts);
  return pieces;
}

Box Pieces::operator[](int piece) const {
  if (!is_grid()) return boxes_[piece];
  Box box{.offsets = Dims(edges_.size()), .sizes = Dims(edges_.size())};
  for_each_axis(piece, [&](std::size_t axis, std::int64_t start, std::int64_t end) {
    box.offsets[axis] = start;
    box.sizes[axis] = end - start;
  });
  return box;
}

std::int64_t Pieces::elements(int piece) const {
  if (!is_grid()) return boxes_[piece].elements();
  std::int64_t count = 1;
  for_each_axis(piece, [&](std::size_t /*axis*/, auto start, auto end) { count *= end - start; });
  return count;
}

std::int64_t Pieces::most_elements() const {
  std::int64_t most = 0;
  if (!is_grid()) {
    for (const Box& box : boxes_) most = std::max(most, box.elements());
    return most;
  }
  most = 1;
  for (const RunList& edges : edges_) {
    std::int64_t widest = 0;
    for_each_width(edges, [&](std::int64_t width, int) { widest = std::max(widest, width); });
    most *= widest;
  }
  return most;
}

RunList Pieces::element_counts() const {
  RunList counts;
  if (!is_grid()) {
    for (const Box& box : boxes_) counts.push_back(box.elements());
    return counts;
  }
  // Each axis, from the last up, repeats the counts of those after it for each of its cells.
  counts.push_back(1);
  for (const RunList& edges : edges_ | std::views::reverse) {
    const RunList inner = std::exchange(counts, {});
    for_each_width(edges, [&](std::int64_t width, int cells) {
      if (inner.is_constant()) {
        counts.append_run(width * inner[0], 0, cells * inner.size());
        return;
      }
      for (int cell = 0; cell < cells; ++cell) {
        inner.for_each([&](std::int64_t count) { counts.push_back(width * count); });
      }
    });
  }
  return counts;
}

std::vector<Box> Pieces::boxes() const {
  std::vector<Box> all;
  all.reserve(size_);
  for (int piece = 0; piece < size_; ++piece) all.push_back((*this)[piece]);
  return all;
}

std::vector<int> Pieces::within(const Box& box) const {
  std::vector<int> found;
  if (box.empty()) return found;
  if (!is_grid()) {
    const auto row_of = [](const Box& one) { return one.axes() == 0 ? 0 : one.offsets.front(); };
    auto piece = std::ranges::lower_bound(boxes_, row_of(box) - most_rows_, {}, row_of);
    for (; piece != boxes_.end() && (box.axes() == 0 || row_of(*piece) < box.end(0)); ++piece) {
      if (intersect(*piece, box)) found.push_back(static_cast<int>(piece - boxes_.begin()));
    }
    return found;
  }
  // The cells in `box` are the Cartesian product of a range of cells on each axis.
  found.push_back(0);
  for (std::size_t axis = 0; axis < edges_.size(); ++axis) {
    const RunList& edges = edges_[axis];
    const int cells = edges.size() - 1;
    if (cells == 1) continue;
    const int first = edges.count_below(box.offsets[axis] + 1) - 1;
    const int count = edges.count_below(box.end(axis)) - first;
    std::vector<int> finer(found.size() * count);
    auto out = finer.begin();
    for (const int outer : found) {
      std::iota(out, out + count, (outer * cells) + first);
      out += count;
    }
    found = std::move(finer);
  }
  return found;
}

std::vector<RunList> Pieces::cuts() const {
  std::vector<RunList> cuts;
  cuts.reserve(edges_.size());
  for (const RunList& edges : edges_) cuts.push_back(edges.prefix(edges.size() - 1));
  return cuts;
}

}  // namespace shardkeep
