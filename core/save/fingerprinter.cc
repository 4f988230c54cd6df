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

/// Computes the block sums of up to limits::kCopyBytes of a shard in host memory, from byte `begin`
/// of its elements in row-major order. `all_sums` has a place for every block of the shard.
void sum_part(const View& shard, std::int64_t begin, std::vector<BlockSums>& all_sums) {
  const PackedRange range{.box = &shard.box,
                          .dtype = shard.dtype,
                          .begin = begin,
                          .end = std::min(begin + limits::kCopyBytes, shard.bytes())};
  const std::int64_t length = range.end - begin;
  const auto sums = std::span(all_sums).subspan(count_blocks(begin), count_blocks(length));
  if (const std::byte* data = find_in_place(range, shard)) {
    sum_blocks({data, static_cast<std::size_t>(length)}, sums);
    return;
  }
  const Buffer packed(length);
  pack(shard, range, packed.data());
  sum_blocks(packed.slice(0, length), sums);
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
  struct Shard {
    std::size_t slice;
    std::size_t view;
    std::int64_t bytes;
    std::vector<BlockSums> sums;
  };
  std::vector<StagedSlice> slices;
  std::vector<Shard> shards;
  // A task is a shard and the byte at which its part starts, so that threads share a large one.
  std::vector<std::pair<std::size_t, std::int64_t>> tasks;
  std::vector<std::size_t> first_tasks{0};  // of each slice
  for (const int number : arrays) {
    const StagedSlice& slice =
        slices.emplace_back(StagedSlice::whole(number, state_->arrays[number]));
    for (std::size_t view = 0; view < slice.views.size(); ++view) {
      const std::int64_t bytes = slice.views[view].stored().bytes();
      for (std::int64_t at = 0; at < bytes; at += limits::kCopyBytes) {
        tasks.emplace_back(shards.size(), at);
      }
      shards.push_back({.slice = slices.size() - 1,
                        .view = view,
                        .bytes = bytes,
                        .sums = std::vector<BlockSums>(count_blocks(bytes))});
    }
    first_tasks.push_back(tasks.size());
  }
  TaskQueue queue({usable_threads()});
  Batches(slices, stager_, staging_).run(queue, poll_, [&](const Batches::Batch& batch) {
    const std::size_t first = first_tasks[batch.begin];
    const auto sum = [&, first](const TaskQueue::Context& context) {
      const auto [number, begin] = tasks[first + context.task];
      Shard& shard = shards[number];
      sum_part(slices[shard.slice].views[shard.view].stored(), begin, shard.sums);
    };
    queue.add(/*pool=*/0, first_tasks[batch.end] - first, sum);
  });
  for (const Shard& shard : shards) {
    out[slices[shard.slice].array].emplace_back(Fingerprint::of_sums(shard.sums, shard.bytes));
  }
}

}  // namespace shardkeep
