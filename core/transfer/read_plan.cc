// Finds the blocks that each wanted box touches, and joins them into requests.
#include "transfer/read_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "formats/format_table.h"
#include "geometry/tiling.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// The blocks [first, second) of an extent.
using BlockRange = std::pair<std::int64_t, std::int64_t>;

/// Finds the blocks of a piece's extent that a box within the piece touches, for any strides.
class BlockFinder {
 public:
  BlockFinder(const LocatedPiece& source, std::int64_t block_bytes)
      : box_(source.box),
        elements_(&source.placement->elements),
        axes_(box_->axes()),
        block_bytes_(block_bytes) {
    std::iota(axes_.begin(), axes_.end(), 0);
    std::ranges::sort(axes_, std::greater{}, [&](std::size_t axis) { return stride(axis); });
  }

  /// Appends the blocks of `part` to `out`. The ranges may overlap.
  void add(const Box& part, std::vector<BlockRange>& out) const {
    add(part, out, /*depth=*/0, elements_->start);
  }

 private:
  /// Walks the axes from `depth` inwards. `start` is the byte that the outer axes have led to.
  void add(const Box& part, std::vector<BlockRange>& out, std::size_t depth,
           std::int64_t start) const {
    // Rows that start no more than a block apart leave no block between them untouched.
    if (depth == axes_.size() || stride(axes_[depth]) <= block_bytes_) {
      std::int64_t last = start;
      for (const std::size_t axis : std::span(axes_).subspan(depth)) {
        start += distance(axis, part.offsets[axis]);
        last += distance(axis, part.end(axis) - 1);
      }
      out.emplace_back(start / block_bytes_, (last / block_bytes_) + 1);
      return;
    }
    const std::size_t axis = axes_[depth];
    for (std::int64_t row = part.offsets[axis]; row < part.end(axis); ++row) {
      add(part, out, depth + 1, start + distance(axis, row));
    }
  }

  [[nodiscard]] std::int64_t stride(std::size_t axis) const { return elements_->strides[axis]; }
  [[nodiscard]] std::int64_t distance(std::size_t axis, std::int64_t position) const {
    return (position - box_->offsets[axis]) * stride(axis);
  }

  const Box* box_;
  const Arrangement* elements_;
  std::vector<std::size_t> axes_;  // outermost first
  std::int64_t block_bytes_;
};

/// Sorts the ranges, and joins those that touch or overlap.
std::vector<BlockRange> coalesce(std::vector<BlockRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<BlockRange> joined;
  for (const BlockRange& range : ranges) {
    if (!joined.empty() && range.first <= joined.back().second) {
      joined.back().second = std::max(joined.back().second, range.second);
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

/// Adds a span to the last read if it lies close enough, and otherwise starts a new read. Spans
/// must come in file order.
void add_span(Read::Span span, const ReadSizes& sizes, std::vector<Read>& reads) {
  const Placement& placement = *span.source.placement;
  const int file = placement.extent.file;
  const FileRange range{
      .file = file, .offset = placement.extent.offset + span.begin, .bytes = span.end - span.begin};
  std::byte* in_place = nullptr;
  if (span.targets.size() == 1 && range.bytes >= sizes.in_place && span.source.is_packed()) {
    in_place = find_in_place({span.source.box, placement.elements.dtype, span.begin, span.end},
                             *span.targets.front());
  }
  if (in_place == nullptr && !reads.empty() && reads.back().in_place == nullptr) {
    FileRange& last = reads.back().range;
    // The gap is negative where two pieces are views of one storage.
    const std::int64_t gap = range.offset - (last.offset + last.bytes);
    const std::int64_t joined = last.bytes + std::max<std::int64_t>(gap + range.bytes, 0);
    if (last.file == file && gap <= sizes.gap && joined <= sizes.request) {
      last.bytes = joined;
      reads.back().spans.push_back(std::move(span));
      return;
    }
  }
  reads.push_back({.range = range, .in_place = in_place});
  reads.back().spans.push_back(std::move(span));
}

}  // namespace

bool LocatedPiece::is_packed() const {
  const Arrangement& elements = placement->elements;
  if (placement->is_compressed || elements.is_conjugated || elements.is_negated) return false;
  const std::int64_t size = elements.dtype->size;
  return is_row_major(*box, elements.strides, size) && elements.start == 0 &&
         placement->extent.bytes == box->elements() * size;
}

std::vector<PieceId> pieces_within(const Manifest& manifest, int array, const Box& box) {
  std::vector<PieceId> found;
  for (const int piece : manifest.layout_of(array).pieces.within(box)) {
    found.push_back({.array = array, .piece = piece});
  }
  return found;
}

void require_whole_arrays(const Manifest& manifest, const std::set<int>& arrays) {
  if (traits_of(manifest.format).has_whole_tensors) return;
  std::map<int, std::vector<TilingFault>> by_layout;
  std::vector<std::string> names;
  std::vector<std::string> lost;
  std::string first_key;
  for (const int array : arrays) {
    const Layout& layout = manifest.layout_of(array);
    const auto [faults, is_new] = by_layout.try_emplace(manifest.arrays[array].layout);
    if (is_new && !layout.pieces.is_grid()) {
      faults->second = find_tiling_faults(Box::whole(layout.shape), layout.pieces.boxes());
    }
    require_few_tiling_faults(std::ssize(lost) + std::ssize(faults->second));
    for (const auto& [kind, where] : faults->second) {
      if (names.empty()) names = manifest.array_names();
      lost.push_back(concat(box_text(where), " of ", names[array]));
      if (lost.size() == 1) first_key = unquoted_key(names[array]);
      if (kind == TilingFault::Kind::Gap) continue;
      fail({.code = ErrorCode::Damaged, .key = unquoted_key(names[array])},
           "the checkpoint has two copies of ", lost.back(),
           ", so it holds files of several saves; remove the stale ones");
    }
  }
  if (lost.empty()) return;
  fail({.code = ErrorCode::Damaged, .key = first_key}, "the checkpoint has gaps: it lacks ",
       short_list(lost),
       ". That data was never written, or a file is missing; load an earlier checkpoint, "
       "or leave these keys out");
}

std::int64_t bytes_filled_by(const std::vector<CopyRequest>& copies) {
  std::int64_t total = 0;
  for (const auto& [source, view] : copies) {
    std::int64_t bytes = view->dtype->size;
    for (std::size_t axis = 0; axis < view->box.axes(); ++axis) {
      const std::int64_t begin = std::max(source.box->offsets[axis], view->box.offsets[axis]);
      const std::int64_t end = std::min(source.box->end(axis), view->box.end(axis));
      bytes *= std::max<std::int64_t>(end - begin, 0);
    }
    total += bytes;
  }
  return total;
}

std::vector<ByteRange> find_blocks(const LocatedPiece& source, const std::vector<Box>& parts,
                                   std::int64_t block_bytes) {
  if (parts.empty()) return {};
  const std::int64_t bytes = source.placement->extent.bytes;
  // A compressed piece can only be read whole.
  if (source.placement->is_compressed || bytes <= block_bytes) return {{0, bytes}};
  const BlockFinder finder(source, block_bytes);
  std::vector<BlockRange> blocks;
  for (const Box& part : parts) finder.add(part, blocks);
  std::vector<ByteRange> ranges = coalesce(std::move(blocks));
  for (auto& [begin, end] : ranges) {
    begin *= block_bytes;
    end = std::min(end * block_bytes, bytes);
  }
  return ranges;
}

std::vector<Read> join_spans(std::vector<Read::Span> spans, const ReadSizes& sizes) {
  const auto place_of = [](const Read::Span& span) {
    const Extent& extent = span.source.placement->extent;
    return std::tuple(extent.file, extent.offset + span.begin, span.source.id);
  };
  if (!std::ranges::is_sorted(spans, {}, place_of)) std::ranges::sort(spans, {}, place_of);
  std::vector<Read> reads;
  for (Read::Span& span : spans) add_span(std::move(span), sizes, reads);
  return reads;
}

std::vector<Read> plan_reads(const std::vector<CopyRequest>& copies, std::int64_t block_bytes,
                             const ReadSizes& sizes) {
  std::vector<const CopyRequest*> by_piece;
  by_piece.reserve(copies.size());
  for (const CopyRequest& copy : copies) by_piece.push_back(&copy);
  std::ranges::sort(by_piece, {}, [](const CopyRequest* copy) {
    return std::pair(copy->source.placement, copy);
  });
  const std::int64_t most = std::max<std::int64_t>(sizes.request / block_bytes, 1) * block_bytes;
  std::vector<Read::Span> spans;
  spans.reserve(copies.size());
  std::vector<Box> parts;
  std::vector<const View*> targets;
  for (auto copy = by_piece.begin(); copy != by_piece.end();) {
    const LocatedPiece source = (*copy)->source;
    parts.clear();
    targets.clear();
    for (; copy != by_piece.end() && (*copy)->source.placement == source.placement; ++copy) {
      auto part = intersect(*source.box, (*copy)->view->box);
      if (!part) continue;
      parts.push_back(std::move(*part));
      targets.push_back((*copy)->view);
    }
    for (const auto& [first, end] : find_blocks(source, parts, block_bytes)) {
      const std::int64_t step = source.placement->is_compressed ? end : most;
      for (std::int64_t begin = first; begin < end; begin += step) {
        spans.push_back({.source = source,
                         .begin = begin,
                         .end = std::min(begin + step, end),
                         .targets = targets});
      }
    }
  }
  return join_spans(std::move(spans), sizes);
}

}  // namespace shardkeep
