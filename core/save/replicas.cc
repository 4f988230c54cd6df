#include "save/replicas.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/limits.h"
#include "base/wire.h"
#include "save/plan/sources.h"

namespace shardkeep {
namespace {

bool is_held_twice(const LocalArray& array, const Box& box) {
  return !box.empty() && std::ranges::count(array.shards, box, &View::box) > 1;
}

}  // namespace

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

bool has_uncompared_local_replicas(const State& state, const Fingerprints& known) {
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
      const PieceId id{.array = stored[number],
                       .piece = plan.layout_of(stored[number]).pieces.within(box).at(0)};
      if (plan.holders_of(id).size() == 1 && !is_held_twice(array, box)) continue;
      replicas_.push_back({.array = number,
                           .shard = shard,
                           .first_piece = id,
                           .holder_set = plan.holder_set_of(id)});
      if (arrays_.empty() || arrays_.back() != number) arrays_.push_back(number);
    }
  }
}

ReplicaComparison::Digests ReplicaComparison::digest(const Fingerprints& taken) const {
  std::map<int, std::set<std::pair<PieceId, std::optional<Fingerprint>>>> by_holder_set;
  for (const Replica& replica : replicas_) {
    by_holder_set[replica.holder_set].emplace(replica.first_piece,
                                              taken[replica.array].at(replica.shard));
  }
  Digests digests;
  for (const auto& [holder_set, distinct] : by_holder_set) {
    const std::vector listed(distinct.begin(), distinct.end());
    digests.emplace_back(holder_set, Fingerprint::of(bytes_of(wire::encode(listed))));
    // Devices of one rank that differ need versions too, even if all ranks have the same digest. A
    // second digest makes rank 0 see a difference.
    const auto piece_of = [](const auto& replica) { return replica.first; };
    if (std::ranges::adjacent_find(listed, {}, piece_of) != listed.end()) {
      digests.emplace_back(holder_set, Fingerprint{});
    }
  }
  return digests;
}

std::vector<int> ReplicaComparison::find_differing_holder_sets(Session& session,
                                                               const Digests& digests) {
  return session.gather(digests, [](const std::vector<Digests>& all) {
    std::unordered_map<int, Fingerprint> first_seen;
    std::set<int> differing;
    for (const Digests& of_rank : all) {
      for (const auto& [holder_set, digest] : of_rank) {
        if (first_seen.emplace(holder_set, digest).first->second != digest)
          differing.insert(holder_set);
      }
    }
    return std::vector(differing.begin(), differing.end());
  });
}

void ReplicaComparison::add_fingerprints(const std::vector<int>& differing,
                                         const Fingerprints& taken, Fingerprints& known) const {
  for (const Replica& replica : replicas_) {
    if (!std::ranges::binary_search(differing, replica.holder_set)) continue;
    known[replica.array].resize(taken[replica.array].size());
    known[replica.array][replica.shard] = taken[replica.array][replica.shard];
  }
}

}  // namespace shardkeep
