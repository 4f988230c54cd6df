#include "save/plan/stock_plan.h"

#include <numeric>
#include <set>

#include "base/error.h"
#include "geometry/tiling.h"
#include "save/plan/assign_writers.h"
#include "save/plan/merge.h"
#include "save/plan/sources.h"

namespace shardkeep {

std::vector<std::vector<std::pair<int, Dims>>> choose_shard_writers(
    const std::vector<State>& states) {
  std::vector<DedupGather::Parts> descriptions;
  for (const State& state : states) {
    check_shards(state);
    descriptions.push_back(
        describe(state, Fingerprints(state.arrays.size()), static_cast<int>(states.size())));
  }
  Manifest manifest = merge_states(GatheredState::of(DedupGather::of(descriptions)),
                                   {.piece_bytes = limits::kTensorBytes})
                          .manifest;
  std::vector<int> hosts(states.size());
  std::iota(hosts.begin(), hosts.end(), 0);
  assign_writers(manifest, hosts, {});

  std::vector<std::vector<int>> sources;
  sources.reserve(states.size());
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    sources.push_back(find_sources(states[rank], manifest, rank).of_stored);
  }
  std::vector<std::vector<std::pair<int, Dims>>> shards(states.size());
  manifest.for_each_piece([&](PieceId id) {
    const int rank = manifest.stream_of(id).rank;
    shards[rank].emplace_back(sources[rank][id.array], manifest.box_of(id).offsets);
  });
  return shards;
}

void require_stored_whole(const std::string& name, const Dims& shape,
                          const std::vector<Box>& chunks) {
  const ErrorDetails details{.code = ErrorCode::Damaged, .key = name};
  std::set<Box> distinct;
  for (const Box& chunk : chunks) {
    if (chunk.empty()) continue;
    if (!lies_within(chunk, shape)) {
      fail(details, "a chunk of ", in_quotes(name), " lies outside it");
    }
    distinct.insert(chunk);
  }
  const auto fault =
      find_tiling_fault(Box::whole(shape), std::vector(distinct.begin(), distinct.end()));
  if (!fault) return;
  fail(details, "the checkpoint ",
       fault->kind == TilingFault::Kind::Gap ? "lacks " : "has two copies of ",
       box_text(fault->where), " of ", in_quotes(name),
       "; the save that wrote it was faulty, so load an earlier checkpoint");
}

}  // namespace shardkeep
