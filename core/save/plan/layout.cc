#include "save/plan/layout.h"

#include <algorithm>

#include "base/advice.h"
#include "base/error.h"
#include "geometry/tiling.h"

namespace shardkeep {
namespace {

/// Throws if the boxes leave a gap or overlap. `holders` has the ranks of each box.
void require_tiling(const CutRequest& request, const std::vector<Box>& boxes,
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

Layout cut_into_pieces(const CutRequest& request, std::vector<HeldBox> held,
                       const OpaqueBoxes& opaque, const std::function<int(Ranks)>& holder_set_of) {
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

  const auto stays_whole = [&](const Box& shard) {
    return shard.elements() <= request.max_elements || opaque.contains(shard);
  };
  if (std::ranges::all_of(shards, stays_whole)) return layout;
  std::vector<std::pair<Box, int>> pieces;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::int64_t limit = stays_whole(shards[i]) ? shards[i].elements() : request.max_elements;
    for (Box& piece : split(shards[i], limit)) {
      pieces.emplace_back(std::move(piece), layout.holders[i]);
    }
  }
  std::ranges::sort(pieces);
  std::vector<Box> boxes;
  layout.holders.clear();
  for (auto& [box, holder_set] : pieces) {
    boxes.push_back(std::move(box));
    layout.holders.push_back(holder_set);
  }
  layout.pieces = Pieces::of(request.shape, std::move(boxes));
  return layout;
}

}  // namespace shardkeep
