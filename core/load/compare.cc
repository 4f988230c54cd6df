#include "load/compare.h"

#include <algorithm>

namespace shardkeep {
namespace {

using ArrayPairs = std::vector<std::pair<int, int>>;

/// A box to compare of the pair at one position.
struct ComparedBox {
  int pair = 0;
  Box box;
};

/// Collective. Reads both sides of each box, and appends the pairs that differ there.
void compare_boxes(Session& session, Checkpoint& checkpoint, const ArrayPairs& pairs,
                   const std::vector<ComparedBox>& boxes, std::int64_t memory,
                   std::vector<int>& differing) {
  const Manifest& manifest = checkpoint.manifest();
  std::vector<std::string> contents(2 * boxes.size());
  Destinations destinations;
  for (std::size_t i = 0; i < contents.size(); ++i) {
    const auto& [pair, box] = boxes[i / 2];
    const int array = i % 2 == 0 ? pairs[pair].first : pairs[pair].second;
    const DType& dtype = *manifest.arrays[array].dtype;
    contents[i].resize(box.elements() * dtype.size);
    destinations.sources.push_back(array);
    destinations.arrays.push_back(
        {.dtype = &dtype,
         .shape = manifest.layout_of(array).shape,
         .shards = {View::packed(box, dtype, mutable_bytes_of(contents[i]).data())}});
  }
  checkpoint.read(session, destinations, {.memory = memory});
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (contents[2 * i] != contents[(2 * i) + 1]) differing.push_back(boxes[i].pair);
  }
}

/// Collective. The same for pairs of values, which every rank reads.
void compare_values(Session& session, Checkpoint& checkpoint, const ArrayPairs& pairs,
                    const std::vector<int>& positions, std::int64_t memory,
                    std::vector<int>& differing) {
  std::vector<PieceId> pieces;
  for (const int position : positions)
    pieces.insert(pieces.end(),
                  {{.array = pairs[position].first}, {.array = pairs[position].second}});
  std::string previous;
  checkpoint.read_items(session, pieces, memory, [&](std::size_t i, std::string item) {
    if (i % 2 == 1 && item != previous) differing.push_back(positions[i / 2]);
    previous = std::move(item);
  });
}

}  // namespace

std::vector<bool> compare_arrays(Session& session, Checkpoint& checkpoint, const ArrayPairs& pairs,
                                 std::int64_t memory) {
  if (pairs.empty()) return {};
  const Manifest& manifest = checkpoint.manifest();
  std::vector<int> differing;
  std::vector<int> values;
  // The boxes go in batches of a fixed size, which are dealt to the ranks in turn.
  std::vector<std::vector<ComparedBox>> batches;
  std::int64_t room = 0;
  for (int pair = 0; pair < std::ssize(pairs); ++pair) {
    const auto [one, other] = pairs[pair];
    const DType& dtype = *manifest.arrays[one].dtype;
    const Dims& shape = manifest.layout_of(one).shape;
    if (one == other) continue;
    if (manifest.arrays[one].is_value) {
      values.push_back(pair);
    } else if (&dtype != manifest.arrays[other].dtype || shape != manifest.layout_of(other).shape) {
      differing.push_back(pair);
    } else {
      for (const Box& box : split(Box::whole(shape), limits::kComparedBytes / dtype.size)) {
        if (batches.empty() || box.elements() * dtype.size > room) {
          batches.emplace_back();
          room = limits::kComparedBytes;
        }
        room -= box.elements() * dtype.size;
        batches.back().push_back({.pair = pair, .box = box});
      }
    }
  }
  batches.resize(round_up(std::ssize(batches), session.size()));
  for (std::size_t i = session.rank(); i < batches.size(); i += session.size())
    compare_boxes(session, checkpoint, pairs, batches[i], memory, differing);
  if (!values.empty()) compare_values(session, checkpoint, pairs, values, memory, differing);

  std::vector<bool> are_equal(pairs.size(), true);
  for (const int pair : session.unite(differing)) are_equal.at(pair) = false;
  return are_equal;
}

}  // namespace shardkeep
