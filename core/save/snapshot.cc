#include "save/snapshot.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/bytes.h"
#include "base/stream_copy.h"
#include "base/workers.h"

namespace shardkeep {
namespace {

/// Returns the bytes that a piece takes in the snapshot.
std::int64_t room_for(const Manifest& manifest, PieceId id) {
  return round_up(manifest.piece_bytes(id), limits::kStagingAlignment);
}

/// Copies bytes [begin, end) of a piece, as it is stored, to their place after `target`. `end` may
/// lie beyond the piece.
void copy_part(const View& source, const Box& piece, std::byte* target, std::int64_t begin,
               std::int64_t end) {
  const View view = source.stored();
  const Box& box = source.opaque_bytes > 0 ? view.box : piece;
  const PackedRange range{.box = &box,
                          .dtype = view.dtype,
                          .begin = begin,
                          .end = std::min(end, box.elements() * view.dtype->size)};
  if (const std::byte* data = find_in_place(range, view)) {
    stream_copy(target + begin, data, range.end - begin);
  } else {
    pack(view, range, target + begin);
  }
}

/// Returns whether the copy of an array may overlap training. Small tensors may not wait, because
/// a forward pass changes some of them too, such as running statistics.
bool may_defer(const LocalArray& array, const Array& stored) {
  return (array.staged_bytes == 0 || array.is_sliceable) && !stored.is_value &&
         Box::whole(array.shape).elements() * array.dtype->size > limits::kSmallBytes;
}

/// Stages the arrays that a device hands over only whole, and copies their pieces to `targets`.
void stage_and_copy(WriteTasks& tasks, const Manifest& manifest, Stager& stager,
                    const std::map<PieceId, std::byte*>& targets, const Poll& poll) {
  TaskQueue queue({usable_threads()});
  Batches(tasks.slices, &stager, tasks.staging).run(queue, poll, [&](const Batches::Batch& batch) {
    std::vector<std::pair<std::size_t, PieceWrite>> writes;
    for (std::size_t slice = batch.begin; slice < batch.end; ++slice) {
      for (const PieceWrite& write : tasks.writes_by_slice[slice])
        writes.emplace_back(slice, write);
    }
    queue.add(/*pool=*/0, writes.size(), [&, writes](const TaskQueue::Context& context) {
      const auto& [slice, write] = writes[context.task];
      copy_part(tasks.source_of(slice, write), manifest.box_of(write.id), targets.at(write.id),
                /*begin=*/0, /*end=*/manifest.piece_bytes(write.id));
    });
  });
}

}  // namespace

Snapshot::Snapshot(WriteTasks& tasks, const Manifest& manifest, const State& state, Stager& stager,
                   bool overlaps, const Poll& poll) {
  std::int64_t bytes = 0;
  for (const std::vector<PieceWrite>& writes : tasks.writes_by_slice) {
    for (const PieceWrite& write : writes) bytes += room_for(manifest, write.id);
  }
  std::byte* const memory = stager.reserve(bytes);

  std::vector<Copy> copies;
  std::vector<Extract> extracts;
  WriteTasks to_stage{.staging = tasks.staging};
  std::map<PieceId, std::byte*> staged_targets;
  WriteTasks from_snapshot;
  std::byte* target = memory;
  for (std::size_t slice = 0; slice < tasks.slices.size(); ++slice) {
    const int number = tasks.slices[slice].array;
    const LocalArray& array = state.arrays[number];
    for (const auto& [id, lane, shard] : tasks.writes_by_slice[slice]) {
      const Box& piece = manifest.box_of(id);
      const bool is_deferred = overlaps && may_defer(array, manifest.arrays[id.array]);
      if (is_deferred) deferred_arrays_.insert(number);
      if (array.staged_bytes == 0) {
        (is_deferred ? deferred_copies_ : copies)
            .push_back({.source = array.shards[shard], .piece = piece, .target = target});
      } else if (array.is_sliceable) {
        extracts.push_back({.array = number,
                            .shard = shard,
                            .box = piece,
                            .offset = target - memory,
                            .may_be_deferred = is_deferred});
      } else {
        staged_targets[id] = target;
      }
      View copy = View::packed(piece, *array.dtype, target);
      copy.opaque_bytes = manifest.opaque_bytes(id);
      from_snapshot.add({.array = number, .shard = 0, .views = {std::move(copy)}},
                        {{.id = id, .lane = lane, .shard = 0}});
      target += room_for(manifest, id);
    }
    if (array.staged_bytes > 0 && !array.is_sliceable) {
      to_stage.add(std::move(tasks.slices[slice]), std::move(tasks.writes_by_slice[slice]));
    }
  }

  stager.extract(extracts, tasks.staging.total);
  copy_all(copies, poll);
  if (!to_stage.slices.empty()) stage_and_copy(to_stage, manifest, stager, staged_targets, poll);
  tasks = std::move(from_snapshot);
}

void Snapshot::finish(const Poll& poll) { copy_all(std::exchange(deferred_copies_, {}), poll); }

void Snapshot::copy_all(const std::vector<Copy>& copies, const Poll& poll) {
  std::vector<std::pair<const Copy*, std::int64_t>> parts;
  for (const Copy& copy : copies) {
    const std::int64_t bytes = copy.source.opaque_bytes > 0
                                   ? copy.source.opaque_bytes
                                   : copy.piece.elements() * copy.source.dtype->size;
    for (std::int64_t at = 0; at < bytes; at += limits::kCopyBytes) parts.emplace_back(&copy, at);
  }
  Workers(usable_threads(), parts.size(), [&](const Workers::Context& context) {
    const auto [copy, at] = parts[context.task];
    copy_part(copy->source, copy->piece, copy->target, at, at + limits::kCopyBytes);
  }).wait(poll);
}

}  // namespace shardkeep
