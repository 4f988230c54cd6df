#include "plan/balance.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace shardkeep {
namespace {

/// Pieces [first, end) of an array, whose writers one number decides.
struct Choice {
  bool is_free;
  std::int64_t bytes;
  PieceId largest;
  int first;
  int end;
};

std::vector<Choice> list_choices(Manifest& manifest) {
  std::vector<Choice> choices;
  const auto add = [&](int array, int first, int end) {
    Choice choice{false, 0, {array, first}, first, end};
    for (int piece = first; piece < end; ++piece) {
      const std::int64_t bytes = manifest.piece_bytes({array, piece});
      if (bytes > choice.bytes) {
        choice.bytes = bytes;
        choice.largest.piece = piece;
      }
    }
    choice.is_free = manifest.holders_of(choice.largest).size() > 1;
    choices.push_back(choice);
  };
  for (int array = 0; array < std::ssize(manifest.arrays); ++array) {
    const std::vector<int>& holders = manifest.layout_of(array).holders;
    const auto pieces = static_cast<int>(holders.size());
    if (pieces == 0) continue;
    // A sharded tensor has pieces in proportion to the ranks, and one rotation keeps the manifest
    // small. A replicated one has few, and can afford a rotation for each.
    if (std::ranges::count(holders, holders[0]) < pieces ||
        manifest.groups[holders[0]].size() == 1) {
      add(array, 0, pieces);
      continue;
    }
    manifest.arrays[array].rotation.assign(pieces, 0);
    for (int piece = 0; piece < pieces; ++piece) add(array, piece, piece + 1);
  }
  std::ranges::sort(choices, {}, [](const Choice& choice) {
    return std::tuple(choice.is_free, -choice.bytes, choice.largest);
  });
  return choices;
}

/// Returns the most bytes that any rank writes.
std::int64_t choose_rotations(Manifest& manifest, const std::vector<int>& host_of) {
  std::vector<std::int64_t> rank_load(manifest.world_size);
  std::vector<std::int64_t> host_load(manifest.world_size);
  for (const Choice& choice : list_choices(manifest)) {
    const Ranks& holders = manifest.holders_of(choice.largest);
    const auto idlest = std::ranges::min_element(holders, {}, [&](int rank) {
      return std::pair(host_load[host_of[rank]], rank_load[rank]);
    });
    const std::ptrdiff_t count = std::ssize(holders);
    manifest.arrays[choice.largest.array].rotation[choice.first] = static_cast<int>(
        (idlest - holders.begin() + count - (choice.largest.piece % count)) % count);
    for (PieceId id{choice.largest.array, choice.first}; id.piece < choice.end; ++id.piece) {
      const int writer = manifest.stream_of(id).rank;
      rank_load[writer] += manifest.piece_bytes(id);
      host_load[host_of[writer]] += manifest.piece_bytes(id);
    }
  }
  return std::ranges::max(rank_load);
}

void choose_lanes(Manifest& manifest) {
  std::vector<std::pair<std::int64_t, int>> largest_first;
  for (int array = 0; array < std::ssize(manifest.arrays); ++array) {
    if (manifest.layout_of(array).pieces.empty()) continue;
    largest_first.emplace_back(-manifest.piece_bytes({array, 0}), array);
  }
  std::ranges::sort(largest_first);
  std::vector<std::vector<std::int64_t>> load(manifest.world_size,
                                              std::vector<std::int64_t>(manifest.lanes));
  for (const auto& [negated_bytes, array] : largest_first) {
    const auto& lanes = load[manifest.stream_of({array, 0}).rank];
    manifest.arrays[array].lane = static_cast<int>(std::ranges::min_element(lanes) - lanes.begin());
    for (PieceId id{array, 0}; id.piece < std::ssize(manifest.layout_of(array).pieces);
         ++id.piece) {
      const Stream stream = manifest.stream_of(id);
      load[stream.rank][stream.lane] += manifest.piece_bytes(id);
    }
  }
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    for (int lane = 0; lane < manifest.lanes; ++lane) {
      if (load[rank][lane] > 0) manifest.files.push_back({{rank, lane}});
    }
  }
}

}  // namespace

void assign_writers(Manifest& manifest, const std::vector<int>& host_of,
                    const BalanceOptions& options) {
  const std::int64_t most_bytes = choose_rotations(manifest, host_of);
  manifest.lanes = static_cast<int>(
      std::clamp<std::int64_t>(most_bytes / options.bytes_per_lane, 1, options.max_lanes));
  choose_lanes(manifest);
}

}  // namespace shardkeep
