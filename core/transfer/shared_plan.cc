// Finds who wants each cell, joins the cells of a stripe into requests, and lays out messages.
#include "transfer/shared_plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>

#include "base/error.h"

namespace shardkeep {
namespace {

static_assert(limits::kTeamRanks <= std::numeric_limits<MemberSet>::digits);

std::span<const Want> wants_of_piece(const std::vector<Want>& wants, PieceId id) {
  return std::ranges::equal_range(wants, id, {}, &Want::id);
}

/// The spans that one member reads for others are those of one file and stripe, with the same
/// wanters. This is also the order of the reads.
struct StripeKey {
  int file = 0;
  std::int64_t stripe = 0;
  MemberSet wanters = 0;

  auto operator<=>(const StripeKey&) const = default;

  [[nodiscard]] int reader() const {
    MemberSet rest = wanters;
    for (auto turn = (file + stripe) % std::popcount(wanters); turn > 0; --turn) rest &= rest - 1;
    return std::countr_zero(rest);
  }
};
using Stripes = std::map<StripeKey, std::vector<Read::Span>>;

/// Adds the spans of one piece, in the cells that the member `self` wants. `like` has the piece and
/// that member's targets.
void add_spans(const Read::Span& like, MemberSet self, const std::vector<WantList>& lists,
               const Cells& cells, std::int64_t stripe_bytes, Stripes& stripes) {
  std::map<std::int64_t, MemberSet> wanters;  // by cell
  std::vector<Want> all_wants;
  for (const WantList& list : lists) {
    const std::span<const Want> wants = wants_of_piece(list.wants, like.source.id);
    for (const std::int64_t cell : cells.touched_by(wants)) wanters[cell] |= list.members;
    all_wants.insert(all_wants.end(), wants.begin(), wants.end());
  }
  const Extent& extent = like.source.placement->extent;
  for (auto [begin, end] : cells.ranges_of(all_wants)) {
    for (std::int64_t cell = cells.containing(begin); begin < end; begin = cells.end(cell++)) {
      if ((wanters.at(cell) & self) == 0) continue;
      std::vector<Read::Span>& spans =
          stripes[{.file = extent.file,
                   .stripe = (extent.offset + cells.begin(cell)) / stripe_bytes,
                   .wanters = wanters.at(cell)}];
      if (spans.empty() || spans.back().source.id != like.source.id || spans.back().end != begin) {
        spans.push_back(like);
        spans.back().begin = begin;
      }
      spans.back().end = std::min(end, cells.end(cell));
    }
  }
}

/// The boxes of `wants` that lie in a span of a packed piece.
std::vector<Box> boxes_in(const Read::Span& span, std::span<const Want> wants) {
  const std::int64_t size = span.source.placement->elements.dtype->size;
  std::vector<Box> boxes;
  for_each_box_in_range(*span.source.box, span.begin / size, span.end / size,
                        [&](const Box& stored, std::int64_t /*first*/) {
                          for (const Want& want : wants) {
                            if (auto box = intersect(stored, want.part))
                              boxes.push_back(std::move(*box));
                          }
                        });
  return boxes;
}

}  // namespace

void normalize(std::vector<Want>& wants) {
  std::ranges::sort(wants);
  wants.erase(std::ranges::unique(wants).begin(), wants.end());
}

std::vector<Want> wants_of(const std::vector<CopyRequest>& copies) {
  std::vector<Want> wants;
  for (const auto& [source, view] : copies) {
    if (auto part = intersect(*source.box, view->box))
      wants.push_back({source.id, std::move(*part)});
  }
  normalize(wants);
  return wants;
}

void for_each_wanted_piece(const std::vector<Want>& wants,
                           const std::function<void(std::span<const Want>)>& visit) {
  for (auto first = wants.begin(); first != wants.end();) {
    const auto end =
        std::find_if(first, wants.end(), [&](const Want& want) { return want.id != first->id; });
    visit({first, end});
    first = end;
  }
}

Cells::Cells(const LocatedPiece& piece, std::int64_t block_bytes)
    : piece_(piece),
      block_bytes_(block_bytes),
      cell_bytes_(piece.placement->is_compressed
                      ? std::max<std::int64_t>(piece.placement->extent.bytes, 1)
                      : limits::kBlocksPerCell * block_bytes) {}

std::int64_t Cells::end(std::int64_t cell) const {
  return std::min(begin(cell + 1), piece_.placement->extent.bytes);
}

std::vector<ByteRange> Cells::ranges_of(std::span<const Want> wants) const {
  std::vector<Box> parts;
  parts.reserve(wants.size());
  for (const Want& want : wants) {
    if (want.part.axes() != piece_.box->axes() || !piece_.box->contains(want.part)) {
      fail(ErrorCode::Mismatch, "another rank wants a part that is not in the checkpoint");
    }
    parts.push_back(want.part);
  }
  return find_blocks(piece_, parts, block_bytes_);
}

std::vector<std::int64_t> Cells::touched_by(std::span<const Want> wants) const {
  std::vector<std::int64_t> cells;
  for (const auto& [first, last] : ranges_of(wants)) {
    for (std::int64_t cell = containing(first); begin(cell) < last; ++cell) {
      if (cells.empty() || cells.back() != cell) cells.push_back(cell);
    }
  }
  return cells;
}

std::vector<SharedRead> plan_shared_reads(const std::vector<CopyRequest>& copies, int position,
                                          const std::vector<WantList>& lists,
                                          std::int64_t block_bytes, const ReadSizes& sizes) {
  const MemberSet self = MemberSet{1} << static_cast<unsigned>(position);
  std::map<PieceId, Read::Span> pieces;
  for (const auto& [source, view] : copies) {
    Read::Span& span = pieces[source.id];
    span.source = source;
    span.targets.push_back(view);
  }
  Stripes stripes;
  for (const auto& [id, like] : pieces) {
    add_spans(like, self, lists, Cells(like.source, block_bytes), sizes.request, stripes);
  }

  // A stripe has the cells that begin in it, and its last may reach into the next.
  ReadSizes alone = sizes;
  alone.request += limits::kBlocksPerCell * block_bytes;
  // Whether a read can go in place depends on one member's targets, and all have to cut alike.
  ReadSizes together = alone;
  together.in_place = std::numeric_limits<std::int64_t>::max();
  std::vector<SharedRead> reads;
  for (auto& [key, spans] : stripes) {
    for (Read& read : join_spans(std::move(spans), key.wanters == self ? alone : together)) {
      reads.push_back({.read = std::move(read), .wanters = key.wanters, .reader = key.reader()});
    }
  }
  return reads;
}

MessageLayout MessageLayout::of(const Read& read, const std::vector<Want>& wants) {
  MessageLayout layout;
  for (const Read::Span& span : read.spans) {
    if (!span.source.is_packed()) {
      layout.parts.push_back({.span = &span, .box = std::nullopt, .offset = layout.bytes});
      layout.bytes += span.end - span.begin;
      continue;
    }
    for (Box& box : boxes_in(span, wants_of_piece(wants, span.source.id))) {
      const std::int64_t bytes = box.elements() * span.source.placement->elements.dtype->size;
      layout.parts.push_back({.span = &span, .box = std::move(box), .offset = layout.bytes});
      layout.bytes += bytes;
    }
  }
  if (layout.bytes < read.range.bytes - (read.range.bytes / 8)) return layout;

  layout = {.is_whole_range = true, .bytes = read.range.bytes};
  for (const Read::Span& span : read.spans) {
    layout.parts.push_back({.span = &span, .box = std::nullopt, .offset = read.offset_of(span)});
  }
  return layout;
}

}  // namespace shardkeep
