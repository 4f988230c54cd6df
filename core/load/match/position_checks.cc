// The signs that an optimizer's parameters are no longer at the positions that were saved.
#include "load/match/position_checks.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/error.h"
#include "formats/format_table.h"

namespace shardkeep {
namespace {

constexpr const char* kStagesDiffer = "ranks saved different parameters under this key";

/// Whether a saved mapping is a plain dict whose keys are sorted, which hides the model's order.
bool is_sorted_dict(const std::vector<Node>& nodes, int mapping) {
  std::vector<std::string_view> keys;
  for (const Node& node : nodes) {
    if (node.parent == mapping) keys.emplace_back(node.key.text);
  }
  return nodes[mapping].type.empty() && std::ranges::is_sorted(keys);
}

}  // namespace

void PositionChecks::require_same_groups(int unnamed) const {
  using Sizes = std::vector<int>;
  const auto count = [](Sizes& sizes, int group) {
    sizes.resize(std::max<std::size_t>(sizes.size(), group + 1));
    ++sizes[group];
  };
  Sizes saved_sizes;
  std::unordered_set<std::string_view> first_stage;
  for (const ListedParameter& one : saved_->listed) {
    if (one.stage == 0) {
      count(saved_sizes, one.group);
      first_stage.insert(one.key);
    } else if (!first_stage.contains(one.key) && !has_saved(saved_->node)) {
      refuse(unnamed, kStagesDiffer);
    }
  }
  Sizes live_sizes;
  for (const LiveParameter& one : *live_) count(live_sizes, one.group);
  if (saved_sizes == live_sizes) return;
  const auto text = [](const Sizes& sizes) {
    std::vector<std::string> numbers;
    for (const int size : sizes) numbers.push_back(std::to_string(size));
    return "[" + short_list(numbers) + "]";
  };
  refuse(unnamed, concat("its groups had ", text(saved_sizes),
                         " parameters when it was saved, but have ", text(live_sizes), " here"));
}

void PositionChecks::require_none_moved(int unnamed, const std::vector<int>& partners) const {
  for (int i = 0; i < std::ssize(partners); ++i) {
    if (partners[i] == kNone || partners[i] == i) continue;
    refuse(unnamed, label(i) + " has moved to another position");
  }
}

void PositionChecks::require_same_stage(const std::vector<int>& unnamed) const {
  const auto holders = [&](int node) -> const Ranks& {
    return saved_->manifest->holder_sets[saved_->manifest->nodes[node].holders];
  };
  for (const int i : unnamed) {
    for (const ParameterPlace& place : (*live_)[i].places) {
      if (place.saved == kNone || (has_saved(place.saved) && has_saved(saved_->node))) continue;
      if (std::ranges::includes(holders(place.saved), holders(saved_->node))) continue;
      refuse(i, kStagesDiffer);
    }
  }
}

void PositionChecks::require_same_order(const std::vector<int>& unnamed) const {
  if (!traits_of(saved_->manifest->format).keeps_key_order) return;
  struct Weight {
    int origin;  // its node as it was saved, which gives its place in the saved order
    int parameter;
    auto operator<=>(const Weight&) const = default;
  };
  // For each saved module and each group, the weights by their nodes in the state.
  std::map<std::pair<int, int>, std::map<int, Weight>> by_module_and_group;
  for (const int i : unnamed) {
    const LiveParameter& one = (*live_)[i];
    if (one.places.empty() || one.places.front().saved == kNone) continue;
    const ParameterPlace& place = one.places.front();
    by_module_and_group[{saved_->as_saved(place.saved).parent, one.group}][place.target] = {
        .origin = saved_->origin_of(place.saved), .parameter = i};
  }
  for (const auto& [module_and_group, weights] : by_module_and_group) {
    if (is_sorted_dict(*saved_->original, module_and_group.first)) continue;
    const auto is_reversed = [](const auto& a, const auto& b) { return a.second > b.second; };
    const auto first = std::ranges::adjacent_find(weights, is_reversed);
    if (first == weights.end()) continue;
    refuse(first->second.parameter, "the model has its parameters in another order");
  }
}

std::string PositionChecks::label(int parameter) const {
  const LiveParameter& one = (*live_)[parameter];
  if (!one.places.empty()) return in_quotes(one.places.front().name);
  return one.own_name.empty() ? concat("parameter ", parameter) : in_quotes(one.own_name);
}

void PositionChecks::refuse(int unnamed, const std::string& reason) const {
  const bool has_name = (*live_)[unnamed].has_name();
  fail(ErrorCode::Mismatch, reason, ", and ", label(unnamed),
       " can be matched only by its position, as it has no name ",
       has_name ? "in the checkpoint; " : "here; put its module in the state too, or ",
       "build the model and the optimizer as they were built then");
}

}  // namespace shardkeep
