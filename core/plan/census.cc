#include "plan/census.h"

#include <algorithm>

#include "base/wire.h"

namespace shardkeep {
namespace {

/// Decodes each part of a pool that is used as a T, once.
template <typename T>
class Decoded {
 public:
  explicit Decoded(const Pool& pool) : pool_(&pool), positions_(pool.parts.size(), kNone) {}

  /// The position in `items`.
  int add(int part, auto& items) {
    if (positions_[part] == kNone) {
      positions_[part] = static_cast<int>(items.size());
      items.push_back({wire::decode<T>(pool_->parts[part])});
    }
    return positions_[part];
  }

 private:
  const Pool* pool_;
  std::vector<int> positions_;
};

}  // namespace

int Census::Section::contents_of(int rank) const {
  return contents[std::ranges::lower_bound(ranks, rank) - ranks.begin()];
}

Census Census::of(const Pool& descriptions) {
  Census census;
  Decoded<Cuts> cuts(descriptions);
  Decoded<Outline> outlines(descriptions);
  Decoded<Contents> contents(descriptions);
  for (int rank = 0; rank < std::ssize(descriptions.by_rank); ++rank) {
    const std::vector<int>& parts = descriptions.by_rank[rank];
    census.cuts_of.push_back(cuts.add(parts.at(0), census.cuts));
    for (std::size_t i = 1; i + 1 < parts.size(); i += 2) {
      const int number = outlines.add(parts[i], census.sections);
      census.sections[number].ranks.push_back(rank);
      census.sections[number].contents.push_back(contents.add(parts[i + 1], census.contents));
    }
  }
  for (Section& section : census.sections) {
    std::vector<int>& distinct = section.distinct_contents;
    std::ranges::unique_copy(section.contents, std::back_inserter(distinct));
    std::ranges::sort(distinct);
    distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  }
  return census;
}

}  // namespace shardkeep
