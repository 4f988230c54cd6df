#include "save/plan/gathered_state.h"

#include <algorithm>

#include "base/wire.h"

namespace shardkeep {
namespace {

/// Decodes each part of a pool that is used as a T, once.
template <typename T>
class Decoded {
 public:
  explicit Decoded(const DedupGather& pool) : pool_(&pool), positions_(pool.parts.size(), kNone) {}

  /// The position in `items`.
  int add(int part, auto& items) {
    if (positions_[part] == kNone) {
      positions_[part] = static_cast<int>(items.size());
      items.push_back({wire::decode<T>(pool_->parts[part])});
    }
    return positions_[part];
  }

 private:
  const DedupGather* pool_;
  std::vector<int> positions_;
};

}  // namespace

int GatheredState::Section::contents_of(int rank) const {
  return contents[std::ranges::lower_bound(ranks, rank) - ranks.begin()];
}

GatheredState GatheredState::of(const DedupGather& descriptions) {
  GatheredState gathered;
  Decoded<LocalBoxes> cuts(descriptions);
  Decoded<TreeSection> outlines(descriptions);
  Decoded<SectionHashes> contents(descriptions);
  for (int rank = 0; rank < std::ssize(descriptions.by_rank); ++rank) {
    const std::vector<int>& parts = descriptions.by_rank[rank];
    gathered.cuts_of.push_back(cuts.add(parts.at(0), gathered.cuts));
    for (std::size_t i = 1; i + 1 < parts.size(); i += 2) {
      const int number = outlines.add(parts[i], gathered.sections);
      gathered.sections[number].ranks.push_back(rank);
      gathered.sections[number].contents.push_back(contents.add(parts[i + 1], gathered.contents));
    }
  }
  for (Section& section : gathered.sections) {
    std::vector<int>& distinct = section.distinct_contents;
    std::ranges::unique_copy(section.contents, std::back_inserter(distinct));
    std::ranges::sort(distinct);
    distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  }
  return gathered;
}

}  // namespace shardkeep
