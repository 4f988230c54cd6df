#include "save/replicas.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/wire.h"
#include "save/plan/sources.h"

namespace shardkeep {
namespace {

/// Sums the blocks of a host shard that start at byte `begin`, as it is stored: in row-major order.
void sum_part(const View& shard, std::int64_t begin, std::vector<BlockSums>& all_sums) {
  const PackedRange range{&shard.box, shard.dtype, begin,
                          std::min(begin + limits::kCopyBytes, shard.bytes())};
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

bool is_held_twice(const LocalArray& array, const Box& box) {
  return !box.empty() && std::ranges::count(array.shards, box, &View::box) > 1;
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
  Fingerprints prints(state_->arrays.size());
  if (!on_device.empty()) take_on_device(on_device, prints);
  if (!on_host.empty()) take_on_host(on_host, prints);
  for (const auto& [number, first] : tied) prints[number] = prints[first];
  return prints;
}

void Fingerprinter::take_on_device(const std::vector<int>& arrays, Fingerprints& out) const {
  const std::vector<BlockSums> all = stager_->sum_blocks(arrays);
  std::span<const BlockSums> rest = all;
  for (const int number : arrays) {
    for (const View& shard : state_->arrays[number].shards) {
      const std::int64_t blocks = count_blocks(shard.bytes());
      if (blocks > std::ssize(rest)) fail("a device gave too few sums; this is a bug in shardkeep");
      out[number].emplace_back(Fingerprint::of_sums(rest.first(blocks), shard.bytes()));
      rest = rest.subspan(blocks);
    }
  }
  if (!rest.empty()) fail("a device gave too many sums; this is a bug in shardkeep");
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
      shards.push_back(
          {slices.size() - 1, view, bytes, std::vector<BlockSums>(count_blocks(bytes))});
    }
    first_tasks.push_back(tasks.size());
  }
  const auto start = [&](const Batches::Batch& batch) {
    const std::size_t first = first_tasks[batch.begin];
    return std::make_unique<Workers>(usable_threads(), first_tasks[batch.end] - first,
                                     [&, first](const Workers::Context& context) {
                                       const auto [number, begin] = tasks[first + context.task];
                                       Shard& shard = shards[number];
                                       sum_part(slices[shard.slice].views[shard.view].stored(),
                                                begin, shard.sums);
                                     });
  };
  Batches(slices, stager_, batch_bytes_).run(start, poll_);
  for (const Shard& shard : shards) {
    out[slices[shard.slice].array].emplace_back(Fingerprint::of_sums(shard.sums, shard.bytes));
  }
}

std::vector<int> arrays_compared_first(const State& state, bool is_alone) {
  const std::vector<bool> is_value = find_values(state);
  std::vector<int> chosen;
  for (int number = 0; number < std::ssize(state.arrays); ++number) {
    const LocalArray& array = state.arrays[number];
    const auto is_small_and_whole = [&](const View& shard) {
      return shard.box.sizes == array.shape && !shard.box.empty() &&
             shard.bytes() <= limits::kSmallBytes;
    };
    if (is_value[number] || (!is_alone && std::ranges::any_of(array.shards, is_small_and_whole))) {
      chosen.push_back(number);
    }
  }
  return chosen;
}

bool has_uncompared_copies(const State& state, const Fingerprints& known) {
  for (std::size_t number = 0; number < state.arrays.size(); ++number) {
    const LocalArray& array = state.arrays[number];
    const auto is_twice = [&](const View& shard) { return is_held_twice(array, shard.box); };
    if (known[number].empty() && std::ranges::any_of(array.shards, is_twice)) return true;
  }
  return false;
}

ReplicaComparison::ReplicaComparison(const Manifest& plan, const State& state, int rank,
                                     const Fingerprints& known) {
  const std::vector<int> stored = find_sources(state, plan, rank).stored_as;
  for (int number = 0; number < std::ssize(state.arrays); ++number) {
    if (stored[number] == kNone || !known[number].empty()) continue;
    const LocalArray& array = state.arrays[number];
    for (int shard = 0; shard < std::ssize(array.shards); ++shard) {
      const Box& box = array.shards[shard].box;
      if (box.empty()) continue;
      const PieceId id{stored[number], plan.layout_of(stored[number]).pieces.within(box).at(0)};
      if (plan.holders_of(id).size() == 1 && !is_held_twice(array, box)) continue;
      replicas_.push_back({number, shard, id, plan.holder_set_of(id)});
      if (arrays_.empty() || arrays_.back() != number) arrays_.push_back(number);
    }
  }
}

ReplicaComparison::Digests ReplicaComparison::digest(const Fingerprints& taken) const {
  std::map<int, std::set<std::pair<PieceId, std::optional<Fingerprint>>>> by_group;
  for (const Replica& one : replicas_) {
    by_group[one.group].emplace(one.first_piece, taken[one.array].at(one.shard));
  }
  Digests digests;
  for (const auto& [group, distinct] : by_group) {
    const std::vector listed(distinct.begin(), distinct.end());
    digests.emplace_back(group, Fingerprint::of(bytes_of(wire::encode(listed))));
    // Devices of one rank that differ divide the group, even if all ranks have the same.
    const auto piece_of = [](const auto& replica) { return replica.first; };
    if (std::ranges::adjacent_find(listed, {}, piece_of) != listed.end()) {
      digests.emplace_back(group, Fingerprint{});
    }
  }
  return digests;
}

std::vector<int> ReplicaComparison::find_divided_groups(Session& session, const Digests& own) {
  return session.gather(own, [](const std::vector<Digests>& all) {
    std::unordered_map<int, Fingerprint> first_seen;
    std::set<int> divided;
    for (const Digests& digests : all) {
      for (const auto& [group, digest] : digests) {
        if (first_seen.emplace(group, digest).first->second != digest) divided.insert(group);
      }
    }
    return std::vector(divided.begin(), divided.end());
  });
}

void ReplicaComparison::report(const std::vector<int>& divided, const Fingerprints& taken,
                               Fingerprints& known) const {
  for (const Replica& one : replicas_) {
    if (!std::ranges::binary_search(divided, one.group)) continue;
    known[one.array].resize(taken[one.array].size());
    known[one.array][one.shard] = taken[one.array][one.shard];
  }
}

}  // namespace shardkeep
