// Gives each leaf a name that no other has.
#include "formats/dcp/flat_names.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"

namespace shardkeep {
namespace {

using Children = std::vector<std::vector<int>>;

/// Stands for a node that gets no name, in the result of name_suffixes().
constexpr int kUnnamed = -2;

/// For each node, the rank in the suffix of its dotted name, as in "@rank3". kNone if the name has
/// no suffix.
std::vector<int> name_suffixes(const Manifest& manifest, const Children& children, int rank) {
  // For each node that has versions, the one that takes the plain name.
  std::vector<int> named(manifest.nodes.size(), kNone);
  std::vector<int> suffixes(manifest.nodes.size(), kNone);
  for (int i = 1; i < std::ssize(manifest.nodes); ++i) {
    const Node& node = manifest.nodes[i];
    const NodeKind parent_kind = manifest.nodes[node.parent].kind;
    suffixes[i] = suffixes[node.parent];
    if (!has_versions(parent_kind)) continue;
    if (named[node.parent] == kNone) {
      const int ranks_version =
          rank == kNone ? kNone : manifest.version_of(children[node.parent], rank);
      named[node.parent] = ranks_version == kNone ? i : ranks_version;
    }
    if (named[node.parent] == i) continue;
    const bool is_named = suffixes[i] != kUnnamed && parent_kind == NodeKind::PerRank;
    suffixes[i] = is_named ? manifest.holder_sets[node.holders].front() : kUnnamed;
  }
  return suffixes;
}

/// Whether two keys of one mapping print alike, as 1 and "1" do.
bool has_keys_that_print_alike(const std::vector<Node>& nodes, const Children& children) {
  std::vector<std::string_view> texts;
  for (int parent = 0; parent < std::ssize(nodes); ++parent) {
    if (nodes[parent].kind != NodeKind::Mapping) continue;
    texts.clear();
    for (const int child : children[parent]) texts.emplace_back(nodes[child].key.text);
    std::ranges::sort(texts);
    if (std::ranges::adjacent_find(texts) != texts.end()) return true;
  }
  return false;
}

}  // namespace

void assign_dcp_names(Manifest& manifest, int rank) {
  std::vector<Node>& nodes = manifest.nodes;
  const Children children = list_children(nodes);
  const std::vector<int> suffixes = name_suffixes(manifest, children, rank);

  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_set<std::string_view> taken(nodes.size(), &arena);
  const auto give = [&](int node, std::string name) {
    const bool is_free = taken.insert(nodes[node].dcp_name.emplace(std::move(name))).second;
    if (!is_free) nodes[node].dcp_name.reset();
    return is_free;
  };
  DottedNames dotted(nodes);
  const auto wanted_name = [&](int node) {
    if (suffixes[node] == kNone) return dotted.of(node);
    return dotted.of(node) + ("@rank" + std::to_string(suffixes[node]));
  };

  std::vector<int> collided;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    nodes[i].dcp_name.reset();
    if (!is_leaf(nodes[i].kind) || suffixes[i] == kUnnamed) continue;
    if (!give(i, wanted_name(i))) collided.push_back(i);
  }
  std::unordered_map<std::string, int> last_numbers;
  for (const int node : collided) {
    auto& [name, number] = *last_numbers.try_emplace(wanted_name(node), 2).first;
    while (!give(node, concat(name, "#", number))) ++number;
  }
  manifest.flat_names = !collided.empty() || has_keys_that_print_alike(nodes, children);

  for (int i = 0; i < std::ssize(nodes) && !manifest.flat_names; ++i) {
    if (nodes[i].has_xla_copy() && suffixes[i] == kNone) give(i, wanted_name(i));
  }
}

}  // namespace shardkeep
