#include "save/plan/layout.h"

#include <algorithm>

#include "base/advice.h"
#include "base/error.h"
#include "geometry/tiling.h"

namespace shardkeep {
namespace {

/// Throws if the boxes leave a gap or overlap. `holders` has the ranks of each box.
void require_tiling(const LayoutRequest& request, const std::vector<Box>& boxes,
                    const std::vector<Ranks>& holders) {
  const auto fault = find_tiling_fault(Box::whole(request.shape), boxes);
  if (!fault) return;
  const ErrorDetails details{.code = ErrorCode::Mismatch, .key = request.key};
  if (fault->kind == TilingFault::Kind::Gap) {
    fail(details, in_quotes(request.key), " of shape ", shape_text(request.shape),
         " has a gap: no rank holds ", box_text(fault->where),
         request.world_size == 1
             ? "; this process saves alone" + advice(Advice::JoinGroup, ", so ")
             : "; every rank that holds a part must be in the group and pass it");
  }
  std::vector<std::string> overlapping;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (!boxes[i].contains(fault->where)) continue;
    overlapping.push_back(box_text(boxes[i]) + " on " + name_ranks(holders[i]));
  }
  fail(details, "the shards of ", in_quotes(request.key), " overlap at ", box_text(fault->where),
       ": ", short_list(overlapping), "; shards must be equal or disjoint");
}

}  // namespace

Layout lay_out_shards(const LayoutRequest& request, std::vector<HeldBox> held,
                      const std::function<int(Ranks)>& holder_set_of) {
  const auto precedes = [](const HeldBox& a, const HeldBox& b) {
    const auto order = a.first == b.first ? std::strong_ordering::equal : *a.first <=> *b.first;
    return order == 0 ? a.second < b.second : order < 0;
  };
  if (!std::ranges::is_sorted(held, precedes)) std::ranges::sort(held, precedes);
  std::vector<Box> shards;
  std::vector<Ranks> holders;
  for (const auto& [box, rank] : held) {
    if (shards.empty() || shards.back() != *box) {
      shards.push_back(*box);
      holders.emplace_back();
    }
    holders.back().push_back(rank);
  }
  Layout layout{.shape = request.shape, .pieces = Pieces::of(request.shape, shards), .holders = {}};
  // A grid tiles its tensor by construction.
  if (!layout.pieces.is_grid()) require_tiling(request, shards, holders);
  for (Ranks& ranks : holders) layout.holders.push_back(holder_set_of(std::move(ranks)));
  return layout;
}

void split_large_pieces(Layout& layout, std::int64_t max_elements, const OpaqueBoxes& opaque) {
  if (layout.pieces.most_elements() <= max_elements) return;
  std::vector<std::pair<Box, std::int64_t>> pieces;  // each with its holder set
  for (int i = 0; i < layout.pieces.size(); ++i) {
    const Box shard = layout.pieces[i];
    for (Box& piece : split(shard, opaque.contains(shard) ? shard.elements() : max_elements)) {
      pieces.emplace_back(std::move(piece), layout.holders[i]);
    }
  }
  std::ranges::sort(pieces);
  std::vector<Box> boxes;
  layout.holders = {};
  for (auto& [box, holder_set] : pieces) {
    boxes.push_back(std::move(box));
    layout.holders.push_back(holder_set);
  }
  layout.pieces = Pieces::of(layout.shape, std::move(boxes));
}

}  // namespace shardkeep
