#include "save/write_tasks.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "save/plan/sources.h"

namespace shardkeep {
namespace {

/// Of the shards that have this box, returns the one that belongs to local replica number `index`.
/// LocalReplica tells how those are numbered.
int shard_for(const LocalArray& source, const ShardFingerprints& fingerprints, const Box& box,
              int index) {
  int first = kNone;
  std::set<std::optional<Fingerprint>> distinct;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    if (source.shards[shard].box != box) continue;
    if (index == 0) return shard;
    if (first == kNone) first = shard;
    const bool is_new = distinct.insert(fingerprints.at(shard)).second;
    if (is_new && std::ssize(distinct) > index) return shard;
  }
  return first;
}

/// Returns the pieces of `replica.array` that `replica.rank` writes, in ascending order.
std::vector<PieceWrite> list_writes(const Manifest& plan, const LocalArray& source,
                                    const ShardFingerprints& fingerprints,
                                    const LocalReplica& replica) {
  std::vector<PieceWrite> writes;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    const View& view = source.shards[shard];
    if (shard_for(source, fingerprints, view.box, replica.index) != shard) continue;
    for (const int piece : plan.layout_of(replica.array).pieces.within(view.box)) {
      const PieceId id{.array = replica.array, .piece = piece};
      const Stream stream = plan.stream_of(id);
      if (stream.rank != replica.rank) continue;
      if (!view.box.contains(plan.box_of(id)) || view.opaque_bytes != plan.opaque_bytes(id)) {
        fail(ErrorCode::Other, "the plan has this rank write what it does not hold");
      }
      writes.push_back({.id = id, .lane = stream.lane, .shard = shard});
    }
  }
  std::ranges::sort(writes, {}, &PieceWrite::id);
  return writes;
}

}  // namespace

WriteTasks WriteTasks::list(const Manifest& plan, const State& state,
                            const Fingerprints& fingerprints,
                            const std::vector<LocalReplica>& local_replicas,
                            const WriteTaskOptions& options) {
  const std::vector<int> sources = find_sources(state, plan, options.rank).of_stored;
  std::vector<int> replica_of(sources.size());
  for (const auto& [array, rank, index] : local_replicas) {
    if (rank == options.rank) replica_of.at(array) = index;
  }
  WriteTasks tasks{.batch_bytes = options.batch_bytes};
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    std::vector<PieceWrite> writes =
        list_writes(plan, local, fingerprints[source],
                    {.array = array, .rank = options.rank, .index = replica_of[array]});
    const bool is_sliceable = local.is_sliceable && local.staged_bytes > 0;
    if (is_sliceable && (local.staged_bytes > options.batch_bytes || local.shards.size() > 1)) {
      for (const PieceWrite& write : writes) {
        tasks.add(StagedSlice::of_box(source, local, write.shard, plan.box_of(write.id)), {write});
      }
    } else {
      tasks.add(StagedSlice::whole(source, local), std::move(writes));
    }
  }
  return tasks;
}

void WriteTasks::add(StagedSlice slice, std::vector<PieceWrite> writes) {
  if (writes.empty()) return;
  slices.push_back(std::move(slice));
  writes_by_slice.push_back(std::move(writes));
}

}  // namespace shardkeep
