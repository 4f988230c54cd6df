#include "save/plan/gathered_state.h"

#include <algorithm>

#include "base/wire.h"

namespace shardkeep {
namespace {

/// Decodes the parts that hold a T, each only once however many ranks have sent it.
template <typename T>
class PartDecoder {
 public:
  explicit PartDecoder(const DedupGather& descriptions)
      : descriptions_(&descriptions), positions_(descriptions.parts.size(), kNone) {}

  /// Appends the decoded part to `items`, unless it is there. Returns its position.
  int add(int part, auto& items) {
    if (positions_[part] == kNone) {
      positions_[part] = static_cast<int>(items.size());
      items.emplace_back(wire::decode<T>(descriptions_->parts[part]));
    }
    return positions_[part];
  }

 private:
  const DedupGather* descriptions_;
  std::vector<int> positions_;
};

}  // namespace

int GatheredState::Section::hashes_of(int rank) const {
  return hashes[std::ranges::lower_bound(ranks, rank) - ranks.begin()];
}

GatheredState GatheredState::of(const DedupGather& descriptions) {
  GatheredState gathered;
  PartDecoder<AxisShares> shares(descriptions);
  PartDecoder<BoxPatterns> patterns(descriptions);
  PartDecoder<TreeSection> trees(descriptions);
  PartDecoder<SectionHashes> hashes(descriptions);
  for (int rank = 0; rank < std::ssize(descriptions.by_rank); ++rank) {
    const std::vector<int>& parts = descriptions.by_rank[rank];
    gathered.boxes_of.emplace_back(shares.add(parts.at(0), gathered.shares),
                                   patterns.add(parts.at(1), gathered.patterns));
    for (std::size_t i = 2; i + 1 < parts.size(); i += 2) {
      const int number = trees.add(parts[i], gathered.sections);
      gathered.sections[number].ranks.push_back(rank);
      gathered.sections[number].hashes.push_back(hashes.add(parts[i + 1], gathered.hashes));
    }
  }
  for (Section& section : gathered.sections) {
    std::vector<int>& distinct = section.distinct_hashes;
    std::ranges::unique_copy(section.hashes, std::back_inserter(distinct));
    std::ranges::sort(distinct);
    distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  }
  return gathered;
}

}  // namespace shardkeep
