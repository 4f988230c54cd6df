#include "plan/layout.h"

#include <algorithm>

#include "base/error.h"
#include "geometry/tiling.h"

namespace shardkeep {

void require_tiling(const std::string& name, const Dims& shape, const HeldBoxes& held,
                    int world_size) {
  std::vector<Box> boxes;
  for (const auto& [box, ranks] : held) boxes.push_back(box);
  const auto fault = find_tiling_fault(Box::whole(shape), boxes);
  if (!fault) return;
  if (fault->kind == TilingFault::Kind::Gap) {
    fail(name, " of shape ", shape_text(shape), " has a gap: no rank holds ",
         box_text(fault->where),
         world_size == 1 ? "; this process saves alone, so if others hold the rest, call "
                           "torch.distributed.init_process_group first"
                         : "; every rank that holds a part must be in the group and pass it");
  }
  std::vector<std::string> culprits;
  for (const auto& [box, ranks] : held) {
    if (box.contains(fault->where)) culprits.push_back(box_text(box) + " on " + name_ranks(ranks));
  }
  fail("the shards of ", name, " overlap at ", box_text(fault->where), ": ", short_list(culprits),
       "; shards must be equal or disjoint");
}

Layout cut_into_pieces(const Dims& shape, const HeldBoxes& held, const OpaqueBoxes& opaque,
                       std::int64_t max_elements, const std::function<int(Ranks)>& group_of) {
  std::map<Box, int> pieces;
  for (auto [box, ranks] : held) {
    std::ranges::sort(ranks);
    const int group = group_of(std::move(ranks));
    const std::int64_t limit = opaque.contains(box) ? box.elements() : max_elements;
    for (Box& piece : split(box, limit)) pieces.emplace(std::move(piece), group);
  }
  Layout layout{shape, {}, {}};
  for (const auto& [piece, group] : pieces) {
    layout.pieces.push_back(piece);
    layout.holders.push_back(group);
  }
  return layout;
}

}  // namespace shardkeep
