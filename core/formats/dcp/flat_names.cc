// Gives each leaf a name that no other has.
#include "formats/dcp/flat_names.h"

#include <unordered_map>
#include <unordered_set>

#include "base/error.h"

namespace shardkeep {
namespace {

/// For each node, the suffix of its dotted name, such as "" or "@rank3". Nothing if it gets no
/// name.
std::vector<std::optional<std::string>> version_suffixes(const Manifest& manifest,
                                                         const TreeIndex& tree, int rank) {
  // For each node that has versions, the one that takes the plain name.
  std::vector<int> named(manifest.nodes.size(), kNone);
  std::vector<std::optional<std::string>> suffixes(manifest.nodes.size(), "");
  for (int i = 1; i < std::ssize(manifest.nodes); ++i) {
    const Node& node = manifest.nodes[i];
    const NodeKind parent_kind = manifest.nodes[node.parent].kind;
    suffixes[i] = suffixes[node.parent];
    if (!has_versions(parent_kind)) continue;
    if (named[node.parent] == kNone) {
      const int ranks_version =
          rank == kNone ? kNone : manifest.version_of(tree.children(node.parent), rank);
      named[node.parent] = ranks_version == kNone ? i : ranks_version;
    }
    if (named[node.parent] == i) continue;
    if (suffixes[i] && parent_kind == NodeKind::PerRank) {
      suffixes[i] = concat("@rank", manifest.holder_sets[node.holders].front());
    } else {
      suffixes[i].reset();
    }
  }
  return suffixes;
}

/// Whether two keys of one mapping print alike, as 1 and "1" do.
bool has_keys_that_print_alike(const std::vector<Node>& nodes, const TreeIndex& tree) {
  for (int parent = 0; parent < std::ssize(nodes); ++parent) {
    if (nodes[parent].kind != NodeKind::Mapping) continue;
    std::unordered_set<std::string_view> texts;
    for (const int child : tree.children(parent)) {
      if (!texts.insert(nodes[child].key.text).second) return true;
    }
  }
  return false;
}

}  // namespace

void assign_dcp_names(Manifest& manifest, int rank) {
  std::vector<Node>& nodes = manifest.nodes;
  const TreeIndex tree(nodes);
  const auto suffixes = version_suffixes(manifest, tree, rank);
  for (Node& node : nodes) node.dcp_name.reset();

  std::unordered_set<std::string> taken;
  std::vector<std::pair<int, std::string>> collided;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const auto& suffix = suffixes[i];
    if (!is_leaf(nodes[i].kind) || !suffix) continue;
    std::string name = dotted_name(nodes, i) + *suffix;
    if (taken.insert(name).second) {
      nodes[i].dcp_name = std::move(name);
    } else {
      collided.emplace_back(i, std::move(name));
    }
  }
  std::unordered_map<std::string_view, int> last_numbers;
  for (const auto& [node, name] : collided) {
    int& number = last_numbers.try_emplace(name, 2).first->second;
    while (!taken.insert(concat(name, "#", number)).second) ++number;
    nodes[node].dcp_name = concat(name, "#", number);
  }
  manifest.flat_names = !collided.empty() || has_keys_that_print_alike(nodes, tree);

  for (int i = 0; i < std::ssize(nodes) && !manifest.flat_names; ++i) {
    if (!nodes[i].has_xla_copy() || suffixes[i] != "") continue;
    std::string name = dotted_name(nodes, i);
    if (taken.insert(name).second) nodes[i].dcp_name = std::move(name);
  }
}

}  // namespace shardkeep
