#include "tools/keys.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/error.h"
#include "load/match/version_choice.h"

namespace shardkeep {
namespace {

/// The Levenshtein distance from `pattern` to the substring of `name` that is nearest to it.
int edits_to_fit(std::string_view pattern, std::string_view name) {
  std::vector<int> edits(pattern.size() + 1);
  std::iota(edits.begin(), edits.end(), 0);
  int fewest = edits.back();
  for (const char letter : name) {
    int diagonal = 0;
    for (std::size_t i = 1; i < edits.size(); ++i) {
      const int replaced = diagonal + (pattern[i - 1] == letter ? 0 : 1);
      diagonal = std::exchange(edits[i], std::min({replaced, edits[i] + 1, edits[i - 1] + 1}));
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

/// The names and the subtrees that hold them. Very long ones are left out, to bound the search.
std::set<std::string_view> with_subtrees(const std::vector<std::string>& names) {
  constexpr std::size_t kLongest = 300;
  std::set<std::string_view> all;
  for (const std::string_view name : names) {
    if (name.size() <= kLongest) all.insert(name);
    for (std::size_t dot = name.find('.'); dot < kLongest; dot = name.find('.', dot + 1)) {
      all.insert(name.substr(0, dot));
    }
  }
  return all;
}

}  // namespace

std::vector<Leaf> list_leaves(const Manifest& manifest) {
  const std::vector<Node>& nodes = manifest.nodes;
  std::vector<Leaf> leaves;
  std::map<std::string, int> version_names;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (!is_leaf(nodes[i].kind)) continue;
    std::string name = nodes[i].dcp_name.value_or("");
    if (!nodes[i].dcp_name) {
      name = concat(dotted_name(nodes, i), "@rank", manifest.holder_sets[nodes[i].holders].front());
      // A rank whose devices differed has saved several.
      if (const int uses = ++version_names[name]; uses > 1) name += concat("#", uses);
    }
    leaves.push_back({.name = std::move(name), .node = i, .array = nodes[i].array});
  }
  return leaves;
}

std::vector<Leaf> list_unambiguous_leaves(const Manifest& manifest, const TreeIndex& tree) {
  const std::vector<Node>& nodes = manifest.nodes;
  std::vector<bool> needs_choice(nodes.size());
  for (int i = 0; i < std::ssize(nodes); ++i) {
    needs_choice[i] =
        (i > 0 && needs_choice[nodes[i].parent]) ||
        (nodes[i].kind == NodeKind::Differs && Versions(manifest, tree, i).are_large());
  }
  std::vector<Leaf> leaves;
  std::set<std::string> taken;
  for (Leaf& leaf : list_leaves(manifest)) {
    const Node& node = nodes[leaf.node];
    if (!node.dcp_name && !needs_choice[leaf.node]) continue;
    if (node.dcp_name && needs_choice[leaf.node]) {
      leaf.name += concat("@rank", manifest.holder_sets[node.holders].front());
    }
    while (!taken.insert(leaf.name).second) leaf.name += "#2";
    leaves.push_back(std::move(leaf));
  }
  return leaves;
}

bool matches(const std::string& pattern, const std::string& name) {
  const std::string subtree = pattern.ends_with('.') ? pattern : pattern + ".";
  return name == pattern || name.starts_with(subtree) || name.starts_with(pattern + "@rank") ||
         ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((subtree + "*").c_str(), name.c_str(), 0) == 0;
}

void fail_for_key(const std::string& option, const std::string& pattern,
                  const std::vector<std::string>& names) {
  constexpr std::size_t kSuggestions = 3;
  std::string letters = pattern.substr(0, 300);
  std::erase(letters, '*');
  std::set<std::tuple<int, std::size_t, std::string_view>> near;
  std::vector<std::string> top;
  for (const std::string_view name : with_subtrees(names)) {
    if (name.find('.') == std::string_view::npos) top.push_back(in_quotes(std::string(name)));
    const int edits = edits_to_fit(letters, name);
    if (edits <= (std::ssize(letters) + 2) / 3) near.emplace(edits, name.size(), name);
    if (near.size() > kSuggestions) near.erase(std::prev(near.end()));
  }
  std::string hint;
  for (const auto& [edits, length, name] : near) {
    if (edits > std::get<0>(*near.begin()) + 1) break;
    hint += concat(hint.empty() ? "did you mean '" : " or '", name, "'");
  }
  fail({.code = ErrorCode::Mismatch, .key = pattern}, option, option.empty() ? "" : " ",
       in_quotes(pattern), " matches no key; ",
       hint.empty() ? "the top-level keys are " + short_list(top) : hint + "?");
}

}  // namespace shardkeep
