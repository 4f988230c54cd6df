#include "save/plan/layout_table.h"

#include <algorithm>

namespace shardkeep {

int LayoutTable::for_value(std::int64_t bytes, int holder_set) {
  if (holder_set >= std::ssize(value_layouts_)) value_layouts_.resize(holder_set + 1);
  const auto [entry, is_new] =
      value_layouts_[holder_set].try_emplace(bytes, manifest_->layouts.size());
  if (is_new) manifest_->layouts.push_back(Layout::whole({bytes}, holder_set));
  return entry->second;
}

int LayoutTable::for_tensor(const Tensor& tensor, const BoxSources& sources) {
  if (!tensor.opaque->empty()) return lay_out(tensor, sources);
  const auto [entry, is_new] = tensor_layouts_.try_emplace({tensor.max_elements, sources}, kNone);
  if (is_new) entry->second = lay_out(tensor, sources);
  return entry->second;
}

int LayoutTable::for_boxes(const Tensor& tensor, std::vector<HeldBox> held) {
  const LayoutRequest request{
      .key = tensor.key(), .world_size = manifest_->world_size, .shape = *tensor.shape};
  return add(tensor, lay_out_shards(request, std::move(held), [&](Ranks ranks) {
               return holder_sets_->number_of(std::move(ranks));
             }));
}

int LayoutTable::lay_out(const Tensor& tensor, const BoxSources& sources) {
  const auto [grid, is_new] = grids_.try_emplace(sharding_of(sources));
  if (is_new) {
    grid->second = ChunkGrid::of(list_held(sources), manifest_->world_size, [&](Ranks ranks) {
      return holder_sets_->number_of(std::move(ranks));
    });
  }
  if (auto layout = grid->second ? grid->second->layout_for(*tensor.shape) : std::nullopt) {
    return add(tensor, std::move(*layout));
  }
  // The general way, box by box, also finds and names any gap or overlap.
  std::vector<std::pair<std::vector<Box>, int>> boxes_by_rank;
  for (const HeldPatterns& one : list_held(sources)) {
    boxes_by_rank.emplace_back(expand_boxes(*one.patterns, *one.shares, *tensor.shape), one.rank);
  }
  std::vector<HeldBox> held;
  for (const auto& [boxes, rank] : boxes_by_rank) {
    for (const Box& box : boxes) held.emplace_back(&box, rank);
  }
  return for_boxes(tensor, std::move(held));
}

std::vector<HeldPatterns> LayoutTable::list_held(const BoxSources& sources) const {
  std::vector<HeldPatterns> held;
  for (const auto& [holder_set, box_list] : sources) {
    for (const int rank : manifest_->holder_sets[holder_set]) {
      held.push_back(gathered_->held_by(rank, box_list));
    }
  }
  return held;
}

LayoutTable::Sharding LayoutTable::sharding_of(const BoxSources& sources) {
  Sharding sharding;
  for (const auto& [holder_set, box_list] : sources) {
    sharding.push_back(holder_set);
    for (const int position : distinct_patterns_of(holder_set)) {
      const PatternList& patterns = gathered_->patterns[position].at(box_list);
      sharding.push_back(static_cast<int>(patterns.size()));
      for (const BoxPattern& pattern : patterns) {
        sharding.push_back(static_cast<int>(pattern.size()));
        sharding.insert(sharding.end(), pattern.begin(), pattern.end());
      }
    }
  }
  return sharding;
}

const std::vector<int>& LayoutTable::distinct_patterns_of(int holder_set) {
  std::vector<int>& distinct = distinct_patterns_[holder_set];
  if (!distinct.empty()) return distinct;
  for (const int rank : manifest_->holder_sets[holder_set]) {
    const int position = gathered_->boxes_of[rank].second;
    if (distinct.empty() || distinct.back() != position) distinct.push_back(position);
  }
  std::ranges::sort(distinct);
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  return distinct;
}

int LayoutTable::add(const Tensor& tensor, Layout layout) {
  split_large_pieces(layout, tensor.max_elements, *tensor.opaque);
  const auto [entry, is_new] = numbers_.try_emplace(std::move(layout), manifest_->layouts.size());
  if (is_new) {
    manifest_->layouts.push_back(entry->first);
    is_replicated_.resize(manifest_->layouts.size());
    is_replicated_.back() = has_piece_with_several_holders(entry->first);
  }
  return entry->second;
}

bool LayoutTable::has_piece_with_several_holders(const Layout& layout) const {
  bool has_several = false;
  layout.holders.for_each([&](std::int64_t holder_set) {
    has_several |= manifest_->holder_sets[holder_set].size() > 1;
  });
  return has_several;
}

}  // namespace shardkeep
