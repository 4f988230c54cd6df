#include "save/plan/local_boxes.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/bytes.h"

namespace shardkeep {
namespace {

/// How many of the earlier shares or patterns are tried, so that the search stays linear in a state
/// whose tensors are all cut differently.
constexpr std::size_t kMostTries = 32;

/// Numbers the shares of one rank's boxes.
class ShareFinder {
 public:
  explicit ShareFinder(int world_size) {
    for (int divisor = 1; divisor <= world_size / divisor; ++divisor) {
      if (world_size % divisor == 0) divisors_.insert({divisor, world_size / divisor});
    }
    number_of(AxisShare{});
  }

  /// Returns the position of a share that gives this non-empty range of an axis.
  int find(std::int64_t length, std::pair<std::int64_t, std::int64_t> range) {
    for (int known = 0; std::cmp_less(known, std::min(shares.size(), kMostTries)); ++known) {
      if (shares[known].range_on(length) == range) return known;
    }
    // Several counts of chunks may give this size. The axis of a device mesh divides the world.
    const auto [offset, size] = range;
    const std::int64_t fewest = ceil_div(length, size);
    const auto divisor = divisors_.lower_bound(fewest);
    for (const std::int64_t chunks : {divisor == divisors_.end() ? fewest : *divisor, fewest}) {
      const AxisShare chunk{.chunks = chunks, .first = offset / size};
      if (chunk.range_on(length) == range) return number_of(chunk);
    }
    return number_of({.chunks = 0, .first = offset, .size = size});
  }

  AxisShares shares;

 private:
  int number_of(const AxisShare& share) {
    const auto [entry, is_new] = numbers_.try_emplace(share, shares.size());
    if (is_new) shares.push_back(share);
    return entry->second;
  }

  std::set<std::int64_t> divisors_;
  std::map<AxisShare, int> numbers_;
};

/// Returns the positions of the lists, those with the longest first axis first. A long axis leaves
/// the least doubt of how many chunks there are.
std::vector<int> longest_first(const std::vector<BoxList>& lists) {
  std::vector<int> order(lists.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int list) {
    return std::pair(lists[list].shape.empty() ? 0 : -lists[list].shape.front(), list);
  });
  return order;
}

/// Gives each list without boxes a pattern that the rank has elsewhere, if one is empty on that
/// list's shape. A rank whose chunk lies past a tensor's end then has the patterns of the others.
void fill_empty_lists(const std::vector<BoxList>& lists, LocalBoxes& local) {
  std::set<BoxPattern> known;
  for (const PatternList& patterns : local.patterns) {
    if (patterns.size() == 1 && known.size() < kMostTries) known.insert(patterns.front());
  }
  for (std::size_t list = 0; list < lists.size(); ++list) {
    if (!lists[list].boxes.empty()) continue;
    const Dims& shape = lists[list].shape;
    const auto found = std::ranges::find_if(known, [&](const BoxPattern& pattern) {
      return pattern.size() == shape.size() && expand_boxes({pattern}, local.shares, shape).empty();
    });
    if (found != known.end()) local.patterns[list] = {*found};
  }
}

}  // namespace

std::pair<std::int64_t, std::int64_t> AxisShare::range_on(std::int64_t length) const {
  if (chunks == 0) return {first, size};
  const std::int64_t full = ceil_div(length, chunks);
  const std::int64_t offset = std::min(first * full, length);
  return {offset, std::min(full, length - offset)};
}

LocalBoxes LocalBoxes::of(const std::vector<BoxList>& lists, int world_size) {
  ShareFinder finder(world_size);
  BoxPatterns patterns(lists.size());
  for (const int list : longest_first(lists)) {
    for (const Box& box : lists[list].boxes) {
      BoxPattern& pattern = patterns[list].emplace_back();
      for (std::size_t axis = 0; axis < box.axes(); ++axis) {
        pattern.push_back(
            finder.find(lists[list].shape[axis], {box.offsets[axis], box.sizes[axis]}));
      }
    }
  }
  LocalBoxes local{.shares = std::move(finder.shares), .patterns = std::move(patterns)};
  fill_empty_lists(lists, local);
  return local;
}

std::vector<Box> expand_boxes(const PatternList& patterns, const AxisShares& shares,
                              const Dims& shape) {
  std::vector<Box> boxes;
  for (const BoxPattern& pattern : patterns) {
    Box box = Box::whole(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      std::tie(box.offsets[axis], box.sizes[axis]) =
          shares.at(pattern.at(axis)).range_on(shape[axis]);
    }
    if (!box.empty()) boxes.push_back(std::move(box));
  }
  return boxes;
}

}  // namespace shardkeep
