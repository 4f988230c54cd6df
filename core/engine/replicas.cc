#include "engine/replicas.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/crc32.h"
#include "base/error.h"
#include "base/wire.h"

namespace shardkeep {
namespace {

std::uint32_t continue_crc(const View& shard, std::int64_t begin, std::int64_t end,
                           std::uint32_t crc) {
  if (const std::byte* data = find_in_place({&shard.box, shard.dtype, begin, end}, shard)) {
    return crc32({data, static_cast<std::size_t>(end - begin)}, crc);
  }
  const Buffer buffer(std::min(end - begin, limits::kBlockBytes));
  for (; begin < end; begin += buffer.size()) {
    const std::int64_t length = std::min(end - begin, buffer.size());
    pack(shard, {&shard.box, shard.dtype, begin, begin + length}, buffer.data());
    crc = crc32(buffer.slice(0, length), crc);
  }
  return crc;
}

const View* find_whole(const std::vector<View>& shards, const Dims& shape) {
  const auto found = std::ranges::find_if(
      shards, [&](const View& shard) { return shard.box.sizes == shape && !shard.box.empty(); });
  return found == shards.end() ? nullptr : &*found;
}

}  // namespace

Fingerprint fingerprint(const View& part, const Box& shard, bool in_full) {
  const View view = part.stored();
  const std::int64_t size = view.dtype->size;
  const std::int64_t total = part.opaque_bytes > 0 ? view.bytes() : shard.elements() * size;
  if (in_full || total <= limits::kSmallBytes) {
    return {view.bytes(), continue_crc(view, 0, view.bytes(), 0)};
  }
  std::int64_t first = 0;
  for (std::size_t axis = 0; axis < shard.axes(); ++axis) {
    first = (first * shard.sizes[axis]) + part.box.offsets[axis] - shard.offsets[axis];
  }
  Fingerprint print;
  for (const std::int64_t element : sample_starts(total, size)) {
    const std::int64_t start = (element - first) * size;
    const std::int64_t begin = std::max<std::int64_t>(start, 0);
    const std::int64_t end = std::min(start + limits::kSampleWindowBytes, view.bytes());
    if (begin < end) print = {print.bytes + end - begin, continue_crc(view, begin, end, print.crc)};
  }
  return print;
}

Dims sample_starts(std::int64_t shard_bytes, std::int64_t element_bytes) {
  const std::int64_t last = (shard_bytes - limits::kSampleWindowBytes) / element_bytes;
  Dims starts;
  for (std::int64_t window = 0; window < limits::kSampleWindows; ++window) {
    starts.push_back(last * window / (limits::kSampleWindows - 1));
  }
  return starts;
}

Fingerprint join(const Fingerprint& first, const Fingerprint& second) {
  return {first.bytes + second.bytes, crc32_combine(first.crc, second.crc, second.bytes)};
}

Fingerprints fingerprint_early(const State& state, Stager* stager, const EarlyComparison& how,
                               const Poll& poll) {
  const std::vector<bool> is_value = find_values(state);
  std::vector<Portion> chosen;
  for (int number = 0; number < std::ssize(state.arrays); ++number) {
    const LocalArray& array = state.arrays[number];
    const View* whole = find_whole(array.shards, array.shape);
    if (whole == nullptr || (how.is_alone && !is_value[number])) continue;
    if (array.has_equal_replicas && !how.in_full) continue;
    // A large tensor is not worth a trip from its device of its own.
    if (array.staged_bytes == 0 || whole->stored().bytes() <= limits::kSmallBytes ||
        how.keeps_all) {
      chosen.push_back(Portion::whole(number, array));
    }
  }
  Fingerprints prints(state.arrays.size());
  Waves(chosen, stager, how.wave_bytes)
      .run(
          [&](const Waves::Wave& wave) {
            return std::make_unique<Workers>(
                usable_threads(), wave.end - wave.begin, [&](const Workers::Context& context) {
                  const Portion& portion = chosen[wave.begin + context.task];
                  const View& whole = *find_whole(portion.views, state.arrays[portion.array].shape);
                  prints[portion.array] = {
                      whole.stored().bytes(),
                      fingerprint(whole, whole.box, how.in_full || is_value[portion.array]).crc};
                });
          },
          poll);
  return prints;
}

ReplicaDigests digest_replicas(const Manifest& manifest, const std::vector<Replica>& replicas) {
  std::map<int, std::set<std::pair<PieceId, std::uint32_t>>> by_group;
  for (const auto& [id, crc] : replicas) by_group[manifest.group_of(id)].emplace(id, crc);
  ReplicaDigests digests;
  for (const auto& [group, distinct] : by_group) {
    const std::vector listed(distinct.begin(), distinct.end());
    digests.emplace_back(group, std::hash<std::string>{}(wire::encode(listed)));
    // Devices of one rank that differ divide the group, even if all ranks have the same.
    const auto id_of = [](const auto& replica) { return replica.first; };
    if (std::ranges::adjacent_find(listed, {}, id_of) != listed.end()) {
      digests.emplace_back(group, ~digests.back().second);
    }
  }
  return digests;
}

std::vector<int> find_divided_groups(ReplicaDigests digests) {
  std::ranges::sort(digests);
  std::set<int> groups;
  for (std::size_t i = 1; i < digests.size(); ++i) {
    if (digests[i].first == digests[i - 1].first && digests[i] != digests[i - 1]) {
      groups.insert(digests[i].first);
    }
  }
  return {groups.begin(), groups.end()};
}

std::vector<std::string> find_differing(const Manifest& manifest,
                                        const std::vector<std::vector<Replica>>& by_rank) {
  std::map<PieceId, std::pair<int, std::uint32_t>> first_seen;
  std::map<int, std::vector<int>> culprits;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const Replica& replica : by_rank[rank]) {
      const auto [other, crc] = first_seen.try_emplace(replica.id, rank, replica.crc).first->second;
      if (crc == replica.crc) continue;
      culprits.try_emplace(replica.id.array,
                           other == rank ? std::vector{rank} : std::vector{other, rank});
    }
  }
  std::vector<std::string> differing;
  if (culprits.empty()) return differing;
  const std::vector<std::string> names = manifest.array_names();
  for (const auto& [array, ranks] : culprits) {
    differing.push_back(concat(names[array], " (on ", name_ranks(ranks), ")"));
  }
  return differing;
}

}  // namespace shardkeep
