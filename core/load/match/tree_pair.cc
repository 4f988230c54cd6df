// Finds the saved node for a key of the target: by the key itself, by its text, or by dotted name.
#include "load/match/tree_pair.h"

#include <algorithm>
#include <unordered_set>

#include "formats/format_table.h"
#include "load/match/wrappers.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

bool has_duplicates(const std::vector<std::string_view>& names) {
  return std::unordered_set(names.begin(), names.end()).size() < names.size();
}

}  // namespace

std::vector<int> TreePair::pair_children(int container, int saved_container) const {
  const std::vector<int>& wanted = target_tree_.children(container);
  std::vector<int> partners;
  partners.reserve(wanted.size());
  for (const int child : wanted) {
    const bool is_sought = fit(child) != Fit::Unsaved;
    partners.push_back(is_sought ? saved_tree_.child(saved_container, target(child).key) : kNone);
  }
  // Plain data has no wrappers, so its keys are exact if the format keeps containers as they were.
  const bool has_exact_keys =
      fit(container) == Fit::Follows && traits_of(manifest_->format).keeps_container_kinds;
  if (has_exact_keys || std::ranges::count(partners, kNone) == 0) return partners;

  // A key that is not text keeps the equal key that it has found. All others are paired anew, since
  // under a new wrapper even equal text may name another layer.
  std::unordered_set<int> taken;
  std::vector<std::size_t> positions;
  std::vector<std::string_view> wanted_names;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Key& key = target(wanted[i]).key;
    if (partners[i] != kNone && key.kind != Key::Kind::Text) {
      taken.insert(partners[i]);
    } else if (fit(wanted[i]) != Fit::Unsaved) {
      positions.push_back(i);
      wanted_names.emplace_back(key.text);
    }
  }
  std::vector<int> offered;
  std::vector<std::string_view> offered_names;
  for (const int child : saved_tree_.children(saved_container)) {
    if (taken.contains(child)) continue;
    offered.push_back(child);
    offered_names.emplace_back(saved(child).key.text);
  }
  // Keys such as 1 and "1" cannot be told apart by their text.
  if (has_duplicates(wanted_names) || has_duplicates(offered_names)) return partners;
  const std::vector<int> found = pair_names(wanted_names, offered_names);
  for (std::size_t i = 0; i < found.size(); ++i) {
    partners[positions[i]] = found[i] == kNone ? kNone : offered[found[i]];
  }
  return partners;
}

int TreePair::find_by_name(const std::string& name, const std::vector<bool>& claimed) {
  if (by_name_.empty()) index_names();
  if (const auto exact = by_name_.find(name); exact != by_name_.end()) return exact->second;
  const auto bare = by_bare_name_.find(without_wrappers(name));
  const bool is_free =
      bare != by_bare_name_.end() && bare->second != kNone && !claimed[bare->second];
  return is_free ? bare->second : kNone;
}

void TreePair::index_names() {
  // A name that two nodes share could give a tensor another's values, so it matches neither.
  const auto add = [](auto& index, std::string name, int node) {
    const auto [entry, is_new] = index.emplace(std::move(name), node);
    if (!is_new) entry->second = kNone;
  };
  // A version, and all below it, is reached only through the node that has the versions.
  std::vector<bool> in_version(manifest_->nodes.size());
  for (int node = 1; node < std::ssize(manifest_->nodes); ++node) {
    const int parent = saved(node).parent;
    in_version[node] = in_version[parent] || has_versions(saved(parent).kind);
    if (in_version[node]) continue;
    std::string name = saved_name(node);
    add(by_bare_name_, without_wrappers(name), node);
    add(by_name_, std::move(name), node);
  }
}

Key TreePair::key_in_target(int container, int saved_child) const {
  constexpr std::size_t kMostDigits = 17;  // these always fit in 64 bits
  const auto is_integer = [&](int child) { return target(child).key.kind == Key::Kind::Integer; };
  const std::vector<int>& children = target_tree_.children(container);
  const Key& key = saved(saved_child).key;
  const bool was_number = traits_of(manifest_->format).is_stock_dcp && !children.empty() &&
                          key.text.size() <= kMostDigits && is_number(key.text) &&
                          is_integer(children.front()) && is_integer(children.back());
  return was_number ? Key::of(std::stoll(key.text)) : key;
}

bool holds_tensor(const std::vector<Node>& nodes, const TreeIndex& tree, int node) {
  return nodes[node].kind == NodeKind::Tensor ||
         std::ranges::any_of(tree.children(node),
                             [&](int child) { return holds_tensor(nodes, tree, child); });
}

}  // namespace shardkeep
