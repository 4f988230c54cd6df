#include "save/fingerprinter.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/workers.h"

namespace shardkeep {
namespace {

/// Some elements to hash: a box within one view of a slice. Of a tensor subclass it is the pickle.
struct HashedBox {
  std::size_t slice;
  std::size_t view;
  Box box;
};

/// Computes the block sums of up to limits::kCopyBytes of a box in host memory, from byte `begin`
/// of its elements in row-major order. `all_sums` has a place for every block of the box.
void sum_part(const View& source, const Box& box, std::int64_t begin,
              std::vector<BlockSums>& all_sums) {
  const PackedRange range{
      .box = &box,
      .dtype = source.dtype,
      .begin = begin,
      .end = std::min(begin + limits::kCopyBytes, box.elements() * source.dtype->size)};
  const std::int64_t length = range.end - begin;
  const auto sums = std::span(all_sums).subspan(count_blocks(begin), count_blocks(length));
  if (const std::byte* data = find_in_place(range, source)) {
    sum_blocks({data, static_cast<std::size_t>(length)}, sums);
    return;
  }
  const Buffer packed(length);
  pack(source, range, packed.data());
  sum_blocks(packed.slice(0, length), sums);
}

/// Hashes the boxes, which are in the order of their slices, on all threads.
std::vector<Fingerprint> fingerprint_boxes(std::vector<StagedSlice>& slices,
                                           const std::vector<HashedBox>& boxes, Stager* stager,
                                           const StagingBudget& staging, const Poll& poll) {
  const auto source_of = [&](const HashedBox& one) {
    return slices[one.slice].views[one.view].stored();
  };
  std::vector<std::int64_t> sizes;
  std::vector<std::vector<BlockSums>> sums;
  // A task is a box and the byte at which its part starts, so that threads share a large one.
  std::vector<std::pair<std::size_t, std::int64_t>> tasks;
  std::vector<std::size_t> first_tasks;  // of each slice
  for (const HashedBox& one : boxes) {
    first_tasks.resize(one.slice + 1, tasks.size());
    const std::int64_t bytes = sizes.emplace_back(one.box.elements() * source_of(one).dtype->size);
    for (std::int64_t at = 0; at < bytes; at += limits::kCopyBytes) {
      tasks.emplace_back(sums.size(), at);
    }
    sums.emplace_back(count_blocks(bytes));
  }
  first_tasks.resize(slices.size() + 1, tasks.size());

  TaskQueue queue({usable_threads()});
  Batches(slices, stager, staging).run(queue, poll, [&](const Batches::Batch& batch) {
    const std::size_t first = first_tasks[batch.begin];
    const auto sum = [&, first](const TaskQueue::Context& context) {
      const auto [number, begin] = tasks[first + context.task];
      sum_part(source_of(boxes[number]), boxes[number].box, begin, sums[number]);
    };
    queue.add(/*pool=*/0, first_tasks[batch.end] - first, sum);
  });
  std::vector<Fingerprint> fingerprints;
  fingerprints.reserve(boxes.size());
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    fingerprints.push_back(Fingerprint::of_sums(sums[i], sizes[i]));
  }
  return fingerprints;
}

}  // namespace

Fingerprints Fingerprinter::take(const std::vector<int>& arrays) const {
  std::vector<int> on_device;
  std::vector<int> on_host;
  std::vector<std::pair<int, int>> tied;  // each with the first array that is the same memory
  std::unordered_map<std::string, int> first_with;
  for (const int number : arrays) {
    const LocalArray& array = state_->arrays[number];
    const std::string identity = array.identity();
    const int first =
        identity.empty() ? number : first_with.emplace(identity, number).first->second;
    if (first != number) {
      tied.emplace_back(number, first);
    } else {
      (array.staged_bytes > 0 && array.is_hashed_on_device ? on_device : on_host).push_back(number);
    }
  }
  Fingerprints fingerprints(state_->arrays.size());
  if (!on_device.empty()) take_on_device(on_device, fingerprints);
  if (!on_host.empty()) take_on_host(on_host, fingerprints);
  for (const auto& [number, first] : tied) fingerprints[number] = fingerprints[first];
  return fingerprints;
}

void Fingerprinter::take_on_device(const std::vector<int>& arrays, Fingerprints& out) const {
  const std::vector<BlockSums> all = stager_->sum_blocks(arrays);
  std::span<const BlockSums> rest = all;
  for (const int number : arrays) {
    for (const View& shard : state_->arrays[number].shards) {
      const std::int64_t blocks = count_blocks(shard.bytes());
      if (blocks > std::ssize(rest)) {
        fail(ErrorCode::Other, "a device gave too few sums; this is a bug in shardkeep");
      }
      out[number].emplace_back(Fingerprint::of_sums(rest.first(blocks), shard.bytes()));
      rest = rest.subspan(blocks);
    }
  }
  if (!rest.empty()) {
    fail(ErrorCode::Other, "a device gave too many sums; this is a bug in shardkeep");
  }
}

void Fingerprinter::take_on_host(const std::vector<int>& arrays, Fingerprints& out) const {
  std::vector<StagedSlice> slices;
  std::vector<HashedBox> boxes;
  for (const int number : arrays) {
    const StagedSlice& slice =
        slices.emplace_back(StagedSlice::whole(number, state_->arrays[number]));
    for (std::size_t view = 0; view < slice.views.size(); ++view) {
      boxes.push_back(
          {.slice = slices.size() - 1, .view = view, .box = slice.views[view].stored().box});
    }
  }
  const auto taken = fingerprint_boxes(slices, boxes, stager_, staging_, poll_);
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    out[slices[boxes[i].slice].array].emplace_back(taken[i]);
  }
}

std::map<PieceId, Fingerprint> fingerprint_pieces(const Manifest& manifest, WriteTasks& tasks,
                                                  Stager* stager, const Poll& poll) {
  std::vector<PieceId> pieces;
  std::vector<HashedBox> boxes;
  for (std::size_t slice = 0; slice < tasks.slices.size(); ++slice) {
    for (const PieceWrite& write : tasks.writes_by_slice[slice]) {
      const View& source = tasks.source_of(slice, write);
      pieces.push_back(write.id);
      boxes.push_back(
          {.slice = slice,
           .view = tasks.view_of(slice, write),
           .box = source.opaque_bytes > 0 ? source.stored().box : manifest.box_of(write.id)});
    }
  }
  const auto taken = fingerprint_boxes(tasks.slices, boxes, stager, tasks.staging, poll);
  std::map<PieceId, Fingerprint> by_piece;
  for (std::size_t i = 0; i < pieces.size(); ++i) by_piece.emplace(pieces[i], taken[i]);
  return by_piece;
}

}  // namespace shardkeep
