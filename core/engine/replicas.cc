#include "engine/replicas.h"

#include <algorithm>
#include <map>

#include "base/crc32.h"
#include "base/error.h"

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

const View* find_whole(const LocalArray& array) {
  const auto found = std::ranges::find_if(array.shards, [&](const View& shard) {
    return shard.box.sizes == array.shape && !shard.box.empty();
  });
  return found == array.shards.end() ? nullptr : &*found;
}

}  // namespace

Fingerprint fingerprint(const View& shard, bool in_full) {
  const std::int64_t bytes = shard.bytes();
  if (in_full || bytes <= limits::kSmallBytes) return {bytes, continue_crc(shard, 0, bytes, 0)};
  const std::int64_t size = shard.dtype->size;
  const std::int64_t last_start = (bytes - limits::kSampleWindowBytes) / size;
  std::uint32_t crc = 0;
  for (std::int64_t window = 0; window < limits::kSampleWindows; ++window) {
    const std::int64_t begin = last_start * window / (limits::kSampleWindows - 1) * size;
    crc = continue_crc(shard, begin, begin + limits::kSampleWindowBytes, crc);
  }
  return {bytes, crc};
}

std::vector<std::optional<Fingerprint>> fingerprint_early(State& state, Stager* stager,
                                                          const EarlyComparison& how,
                                                          const Poll& poll) {
  const std::vector<bool> is_value = find_values(state);
  std::vector<int> chosen;
  for (int number = 0; number < std::ssize(state.arrays); ++number) {
    const LocalArray& array = state.arrays[number];
    const View* whole = find_whole(array);
    if (whole == nullptr || (how.is_alone && !is_value[number])) continue;
    // A large tensor is not worth a trip from its device of its own.
    if (array.staged_bytes == 0 || whole->bytes() <= limits::kSmallBytes) chosen.push_back(number);
  }
  std::vector<std::optional<Fingerprint>> prints(state.arrays.size());
  Waves(state.arrays, chosen, stager, how.wave_bytes)
      .run(
          [&](const Waves::Wave& wave) {
            return std::make_unique<Workers>(
                usable_threads(), wave.end - wave.begin, [&](const Workers::Context& context) {
                  const int number = chosen[wave.begin + context.task];
                  prints[number] = fingerprint(*find_whole(state.arrays[number]),
                                               how.in_full || is_value[number]);
                });
          },
          poll);
  return prints;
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
