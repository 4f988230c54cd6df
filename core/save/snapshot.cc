#include "save/snapshot.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/bytes.h"
#include "base/stream_copy.h"

namespace shardkeep {
namespace {

std::int64_t room_for(const Manifest& manifest, PieceId id) {
  return round_up(manifest.piece_bytes(id), limits::kStagingAlignment);
}

/// Bytes [begin, end) of a piece as it is stored, at most.
void copy_part(const View& source, const Box& piece, std::byte* target, std::int64_t begin,
               std::int64_t end) {
  const View view = source.stored();
  const Box& box = source.opaque_bytes > 0 ? view.box : piece;
  const PackedRange range{&box, view.dtype, begin,
                          std::min(end, box.elements() * view.dtype->size)};
  if (const std::byte* data = find_in_place(range, view)) {
    stream_copy(target + begin, data, range.end - begin);
  } else {
    pack(view, range, target + begin);
  }
}

/// Copies the arrays that a device hands over only whole.
void stage_the_rest(WriteTasks& write_tasks, const Manifest& manifest, Stager& stager,
                    const std::map<PieceId, std::byte*>& targets, const Poll& poll) {
  const std::size_t threads = usable_threads();
  const auto copy = [&](const Batches::Batch& batch, std::size_t thread,
                        const auto& /*cancelled*/) {
    for (std::size_t i = batch.begin + thread; i < batch.end; i += threads) {
      for (const auto& [id, lane, shard] : write_tasks.writes_by_slice[i].writes) {
        copy_part(write_tasks.view(i, shard), manifest.box_of(id), targets.at(id), 0,
                  manifest.piece_bytes(id));
      }
    }
  };
  write_tasks.run(&stager, threads, copy, poll);
}

}  // namespace

Snapshot::Snapshot(WriteTasks& write_tasks, const Manifest& manifest, const State& state,
                   Stager& stager, bool overlaps, const Poll& poll) {
  std::int64_t bytes = 0;
  for (const SliceWrites& duty : write_tasks.writes_by_slice) {
    for (const SliceWrites::Write& write : duty.writes) bytes += room_for(manifest, write.id);
  }
  std::byte* const memory = stager.reserve(bytes);

  WriteTasks copied;
  std::vector<Copy> now;
  std::vector<Extract> extracts;
  std::map<PieceId, std::byte*> staged_whole;
  std::byte* target = memory;
  for (std::size_t i = 0; i < write_tasks.writes_by_slice.size(); ++i) {
    const int number = write_tasks.slices[i].array;
    const LocalArray& array = state.arrays[number];
    for (const auto& [id, lane, shard] : write_tasks.writes_by_slice[i].writes) {
      const Box& piece = manifest.box_of(id);
      // A forward pass changes small tensors too, such as running statistics.
      const bool may_be_deferred =
          overlaps && (array.staged_bytes == 0 || array.is_sliceable) &&
          !manifest.arrays[id.array].is_value &&
          Box::whole(array.shape).elements() * array.dtype->size > limits::kSmallBytes;
      if (may_be_deferred) deferred_arrays_.insert(number);
      if (array.staged_bytes == 0) {
        (may_be_deferred ? late_ : now).push_back({array.shards[shard], piece, target});
      } else if (array.is_sliceable) {
        extracts.push_back({number, shard, piece, target - memory, may_be_deferred});
      } else {
        staged_whole[id] = target;
      }
      View copy = View::packed(piece, *array.dtype, target);
      copy.opaque_bytes = manifest.opaque_bytes(id);
      copied.add({number, 0, {std::move(copy)}, 0}, {{{id, lane, 0}}});
      target += room_for(manifest, id);
    }
    if (array.staged_bytes == 0 || array.is_sliceable)
      write_tasks.writes_by_slice[i].writes.clear();
  }
  stager.extract(extracts);
  run(now, poll);

  write_tasks.drop_idle();
  if (!write_tasks.writes_by_slice.empty())
    stage_the_rest(write_tasks, manifest, stager, staged_whole, poll);
  write_tasks = std::move(copied);
}

void Snapshot::finish(const Poll& poll) { run(std::exchange(late_, {}), poll); }

void Snapshot::run(const std::vector<Copy>& copies, const Poll& poll) {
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
