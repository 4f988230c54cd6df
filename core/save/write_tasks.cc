#include "save/write_tasks.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "save/plan/sources.h"

namespace shardkeep {
namespace {

/// Of the shards that have this box, the one that belongs to a copy of the array. See LocalCopy.
int shard_for(const LocalArray& source, const Fingerprints::value_type& prints, const Box& box,
              int copy) {
  int first = kNone;
  std::set<std::optional<Fingerprint>> distinct;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    if (source.shards[shard].box != box) continue;
    if (copy == 0) return shard;
    if (first == kNone) first = shard;
    if (distinct.insert(prints.at(shard)).second && std::ssize(distinct) > copy) return shard;
  }
  return first;
}

SliceWrites duty_for(const Manifest& manifest, int array, const LocalArray& source,
                     const Fingerprints::value_type& prints, const LocalCopy& own) {
  SliceWrites duty;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    const View& view = source.shards[shard];
    if (shard_for(source, prints, view.box, own.copy) != shard) continue;
    for (const int piece : manifest.layout_of(array).pieces.within(view.box)) {
      const Stream stream = manifest.stream_of({array, piece});
      if (stream.rank != own.rank) continue;
      if (!view.box.contains(manifest.box_of({array, piece})) ||
          view.opaque_bytes != manifest.opaque_bytes({array, piece})) {
        fail("the plan has this rank write what it does not hold");
      }
      duty.writes.push_back({{array, piece}, stream.lane, shard});
    }
  }
  std::ranges::sort(duty.writes, {}, &SliceWrites::Write::id);
  return duty;
}

}  // namespace

WriteTasks::WriteTasks(const Manifest& manifest, const State& state, const Fingerprints& prints,
                       const std::vector<LocalCopy>& copies, const WriteTaskOptions& options)
    : options_(options) {
  const std::vector<int> sources = find_sources(state, manifest, options.rank).of_stored;
  std::vector<int> own_copies(sources.size());
  for (const auto& [array, rank, copy] : copies) {
    if (rank == options.rank) own_copies.at(array) = copy;
  }
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    SliceWrites duty =
        duty_for(manifest, array, local, prints[source], {array, options.rank, own_copies[array]});
    const bool is_sliceable = local.is_sliceable && local.staged_bytes > 0;
    if (is_sliceable && (local.staged_bytes > options.batch_bytes || local.shards.size() > 1)) {
      for (const SliceWrites::Write& write : duty.writes) {
        add(StagedSlice::of_box(source, local, write.shard, manifest.box_of(write.id)), {{write}});
      }
    } else {
      add(StagedSlice::whole(source, local), std::move(duty));
    }
  }
}

void WriteTasks::add(StagedSlice slice, SliceWrites duty) {
  if (duty.writes.empty()) return;
  slices.push_back(std::move(slice));
  writes_by_slice.push_back(std::move(duty));
}

void WriteTasks::drop_idle() {
  std::vector<StagedSlice> all = std::exchange(slices, {});
  std::vector<SliceWrites> their_duties = std::exchange(writes_by_slice, {});
  for (std::size_t i = 0; i < all.size(); ++i) add(std::move(all[i]), std::move(their_duties[i]));
}

void WriteTasks::run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll) {
  const auto start = [&](const Batches::Batch& batch) {
    return std::make_unique<Workers>(
        std::max(static_cast<int>(tasks), 1), tasks,
        [&](const Workers::Context& context) { task(batch, context.task, *context.cancelled); });
  };
  Batches(slices, stager, options_.batch_bytes).run(start, poll);
}

}  // namespace shardkeep
