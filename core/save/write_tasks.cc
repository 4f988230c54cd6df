#include "save/write_tasks.h"

#include <algorithm>
#include <map>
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
  WriteTasks tasks{.staging = options.staging};
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    std::vector<PieceWrite> writes =
        list_writes(plan, local, fingerprints[source],
                    {.array = array, .rank = options.rank, .index = replica_of[array]});
    if (local.is_sliceable && local.staged_bytes > 0) {
      for (const PieceWrite& write : writes) {
        const Box box = plan.box_of(write.id);
        tasks.add(StagedSlice::of_box(source, *local.dtype, write.shard, box), {write});
      }
    } else {
      tasks.add(StagedSlice::whole(source, local), std::move(writes));
    }
  }
  return tasks;
}

WriteTasks WriteTasks::for_files(const Manifest& plan, const std::vector<int>& files) const {
  std::set<int> lanes;
  for (const int file : files) lanes.insert(plan.files[file].stream.lane);
  WriteTasks chosen{.staging = staging};
  for (std::size_t i = 0; i < slices.size(); ++i) {
    std::vector<PieceWrite> writes;
    std::ranges::copy_if(writes_by_slice[i], std::back_inserter(writes),
                         [&](const PieceWrite& write) { return lanes.contains(write.lane); });
    if (!writes.empty()) chosen.add(slices[i], std::move(writes));
  }
  return chosen;
}

void WriteTasks::spread_over_lanes(const Manifest& plan, int lanes) {
  if (std::ranges::none_of(slices, &StagedSlice::is_sliceable)) return;
  const std::int64_t run_bytes = std::max(staging.batch / lanes, limits::kWriteBytes);
  // The runs are sorted by where they start in their files. An array that is staged whole may have
  // pieces in several lanes, and so has to come after all that is before it in any of them.
  struct Run {
    std::int64_t position;
    std::size_t number;  // keeps runs that start alike in their order
    StagedSlice slice;
    std::vector<PieceWrite> writes;
  };
  std::vector<Run> runs;
  std::map<int, std::int64_t> lane_ends;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const StagedSlice& slice = slices[i];
    const std::vector<PieceWrite>& writes = writes_by_slice[i];
    std::int64_t position = 0;
    for (const PieceWrite& write : writes) position = std::max(position, lane_ends[write.lane]);
    if (slice.is_sliceable) {
      const View& piece = slice.views.front();
      std::int64_t start = position;
      for (const Box& box : split(piece.box, run_bytes / piece.dtype->size)) {
        runs.push_back({start, runs.size(),
                        StagedSlice::of_box(slice.array, *piece.dtype, slice.shard, box), writes});
        start += box.elements() * piece.dtype->size;
      }
    } else {
      runs.push_back({position, runs.size(), slice, writes});
    }
    for (const PieceWrite& write : writes) lane_ends[write.lane] = position;
    for (const PieceWrite& write : writes) lane_ends[write.lane] += plan.piece_bytes(write.id);
  }
  std::ranges::sort(runs, {}, [](const Run& run) { return std::pair(run.position, run.number); });
  slices.clear();
  writes_by_slice.clear();
  for (Run& run : runs) add(std::move(run.slice), std::move(run.writes));
}

void WriteTasks::add(StagedSlice slice, std::vector<PieceWrite> writes) {
  if (writes.empty()) return;
  slices.push_back(std::move(slice));
  writes_by_slice.push_back(std::move(writes));
}

}  // namespace shardkeep
