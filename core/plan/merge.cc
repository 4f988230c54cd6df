#include "plan/merge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "plan/layout.h"

namespace shardkeep {
namespace {

/// Some ranks have this node of this outline at the place in the tree that is being merged.
struct Claim {
  int outline;
  int node;
  int group;
};
using Claims = std::vector<Claim>;

template <typename T>
int intern(T item, std::map<T, int>& known, std::vector<T>& items) {
  const auto [entry, is_new] = known.try_emplace(std::move(item), static_cast<int>(items.size()));
  if (is_new) items.push_back(entry->first);
  return entry->second;
}

class Merger {
 public:
  Merger(const Census& census, const MergeOptions& options)
      : census_(&census),
        options_(options),
        has_opaque_(std::ranges::any_of(
            census.holdings, [](const Holdings& one) { return !one.opaque_bytes.empty(); })) {}

  Merged run() {
    out().world_size = static_cast<int>(census_->outline_of.size());
    std::vector<Ranks> ranks(census_->outlines.size());
    for (int rank = 0; rank < out().world_size; ++rank) {
      ranks.at(census_->outline_of[rank]).push_back(rank);
    }
    Claims roots;
    for (int outline = 0; outline < std::ssize(ranks); ++outline) {
      trees_.emplace_back(census_->outlines[outline].nodes);
      roots.push_back({outline, 0, group_of(std::move(ranks[outline]))});
    }
    merge(kNone, roots);
    if (options_.is_deduplicated) share_with_all();
    return std::move(merged_);
  }

 private:
  Manifest& out() { return merged_.manifest; }
  [[nodiscard]] const Node& node_of(const Claim& claim) const {
    return census_->outlines[claim.outline].nodes[claim.node];
  }
  [[nodiscard]] const Outline::Entry& entry_of(const Claim& claim) const {
    return census_->outlines[claim.outline].arrays.at(node_of(claim).array);
  }
  [[nodiscard]] const std::optional<Fingerprint>& fingerprint(const Claim& claim, int rank) const {
    return census_->holdings[rank].fingerprints.at(node_of(claim).array);
  }
  [[nodiscard]] const std::vector<Box>& boxes(const Claim& claim, int rank) const {
    return census_->holdings[rank].cuts.at(entry_of(claim).cut);
  }
  [[nodiscard]] std::string name_of(const Claim& claim) const {
    return in_quotes(dotted_name(census_->outlines[claim.outline].nodes, claim.node));
  }
  const Ranks& ranks_of(const Claim& claim) { return out().groups[claim.group]; }
  int group_of(Ranks ranks) { return intern(std::move(ranks), groups_, out().groups); }

  void share_with_all() {
    Ranks all(out().world_size);
    std::iota(all.begin(), all.end(), 0);
    const int group = group_of(std::move(all));
    for (Node& node : out().nodes) {
      if (node.parent == kNone || !has_versions(out().nodes[node.parent].kind))
        node.holders = group;
    }
  }

  int holders_of(const Claims& claims) {
    if (claims.size() == 1) return claims.front().group;
    std::vector<int> parts;
    for (const Claim& claim : claims) parts.push_back(claim.group);
    const auto [entry, is_new] = unions_.try_emplace(std::move(parts), kNone);
    if (is_new) {
      Ranks all;
      for (const Claim& claim : claims) std::ranges::copy(ranks_of(claim), std::back_inserter(all));
      std::ranges::sort(all);
      entry->second = group_of(std::move(all));
    }
    return entry->second;
  }

  /// Every list of claims is kept so that its first claim has the lowest rank.
  void order(Claims& claims) {
    std::ranges::sort(claims, {}, [&](const Claim& claim) { return ranks_of(claim).front(); });
  }

  int add_node(int parent, const Claims& claims, NodeKind kind) {
    const Node& first = node_of(claims.front());
    out().nodes.push_back({parent,
                           first.key,
                           kind,
                           has_versions(kind) ? "" : first.type,
                           kNone,
                           holders_of(claims),
                           {}});
    return static_cast<int>(out().nodes.size()) - 1;
  }

  /// Returns whether the lowest rank has every key that the merged subtree has.
  bool merge(int parent, Claims claims) {
    order(claims);
    std::vector<Claims> versions = split_by_kind(claims);
    if (versions.size() == 1 && is_leaf(node_of(claims.front()).kind)) {
      versions = split_by_contents(claims);
    }
    if (versions.size() == 1) return add(parent, claims);
    merged_.differing.push_back(name_of(claims.front()));
    const int node = add_node(parent, claims, NodeKind::Differs);
    const bool complete = merge(node, versions.front());
    for (std::size_t i = 1; i < versions.size(); ++i) merge(node, versions[i]);
    return complete;
  }

  bool is_whole_tensor(const Claim& claim) {
    if (node_of(claim).kind != NodeKind::Tensor) return false;
    const Box whole = Box::whole(entry_of(claim).shape);
    return whole.empty() || std::ranges::all_of(ranks_of(claim), [&](int rank) {
             return boxes(claim, rank) == std::vector{whole};
           });
  }

  std::vector<Claims> split_by_kind(const Claims& claims) {
    const auto is_whole = [&](const Claim& claim) { return is_whole_tensor(claim); };
    const bool types_may_differ =
        options_.lenient && claims.size() > 1 && std::ranges::all_of(claims, is_whole);
    std::vector<Claims> versions;
    for (const Claim& claim : claims) {
      const auto version = std::ranges::find_if(versions, [&](const Claims& all) {
        return node_of(all[0]).kind == node_of(claim).kind &&
               (!types_may_differ || is_same_type(entry_of(all[0]), entry_of(claim)));
      });
      (version == versions.end() ? versions.emplace_back() : *version).push_back(claim);
    }
    return versions;
  }

  static bool is_same_type(const Outline::Entry& a, const Outline::Entry& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  }

  void require_same_type(const Claims& claims) {
    const Outline::Entry& first = entry_of(claims.front());
    for (const Claim& claim : claims) {
      const Outline::Entry& other = entry_of(claim);
      if (is_same_type(other, first)) continue;
      fail("ranks disagree on the shape or dtype of ", name_of(claim), ": rank ",
           ranks_of(claims.front()).front(), " has ", first.dtype, " ", shape_text(first.shape),
           " but rank ", ranks_of(claim).front(), " has ", other.dtype, " ",
           shape_text(other.shape),
           "; wrap it in shardkeep.PerRank if each rank has its own, or in shardkeep.Sharded if "
           "these are parts of one tensor");
    }
  }

  std::vector<Claims> split_by_contents(const Claims& claims) {
    require_same_type(claims);
    std::map<Fingerprint, std::size_t> known;
    std::vector<std::map<std::size_t, Ranks>> ranks(1);  // by version, then by claim
    for (std::size_t i = 0; i < claims.size(); ++i) {
      for (const int rank : ranks_of(claims[i])) {
        const auto& print = fingerprint(claims[i], rank);
        if (!print && !boxes(claims[i], rank).empty()) return {claims};  // compared while written
        const std::size_t version =
            print ? known.try_emplace(*print, known.size()).first->second : 0;
        if (version == ranks.size()) ranks.emplace_back();
        ranks[version][i].push_back(rank);
      }
    }
    if (ranks.size() == 1) return {claims};
    if (known.rbegin()->first.bytes > limits::kSmallBytes && !options_.lenient) {
      fail(name_of(claims.front()), " differs between rank ", ranks_of(claims.front()).front(),
           " and rank ", ranks[1].begin()->second.front(),
           ", which hold it under the same key; give each rank's its own key, or wrap it in "
           "shardkeep.PerRank");
    }
    std::vector<Claims> versions(ranks.size());
    for (std::size_t version = 0; version < ranks.size(); ++version) {
      for (auto& [i, members] : ranks[version]) {
        versions[version].push_back(
            {claims[i].outline, claims[i].node, group_of(std::move(members))});
      }
    }
    return versions;
  }

  bool add(int parent, const Claims& claims) {
    const NodeKind kind = node_of(claims.front()).kind;
    const int node = add_node(parent, claims, kind);
    if (is_container(kind)) return add_children(node, claims);
    if (kind == NodeKind::PerRank) {
      add_each_rank(node, claims);
    } else {
      const int array = kind == NodeKind::Tensor ? add_tensor(claims)
                                                 : add_value(claims.front(), holders_of(claims));
      out().nodes[node].array = array;
    }
    return true;
  }

  bool add_children(int node, const Claims& claims) {
    std::vector<Claims> children;
    std::unordered_map<std::string, std::size_t> by_key;
    for (const Claim& claim : claims) {
      for (const int child : trees_[claim.outline].children(claim.node)) {
        const Claim child_claim{claim.outline, child, claim.group};
        const auto [entry, is_new] =
            by_key.try_emplace(node_of(child_claim).key.identity(), children.size());
        (is_new ? children.emplace_back() : children[entry->second]).push_back(child_claim);
      }
    }
    const Claim& lowest = claims.front();
    bool complete = children.size() == trees_[lowest.outline].children(lowest.node).size();
    for (Claims& child : children) complete = merge(node, std::move(child)) && complete;
    // Stock's converter lets the whole container override its keys, so a partial one would hide
    // the keys of other ranks.
    if (complete && node_of(lowest).array != kNone) {
      const int array = add_value(lowest, group_of({ranks_of(lowest).front()}));
      out().nodes[node].array = array;
    }
    return complete;
  }

  void add_each_rank(int node, const Claims& claims) {
    Claims versions;
    for (const Claim& claim : claims) {
      const int content = trees_[claim.outline].children(claim.node).at(0);
      for (const int rank : Ranks(ranks_of(claim))) {
        versions.push_back({claim.outline, content, group_of({rank})});
      }
    }
    order(versions);
    for (const Claim& version : versions) merge(node, {version});
  }

  int add_array(const DType& dtype, bool is_value, int layout) {
    out().arrays.push_back({&dtype, is_value, layout});
    return static_cast<int>(out().arrays.size()) - 1;
  }

  int add_value(const Claim& claim, int holders) {
    const auto& print = fingerprint(claim, ranks_of(claim).front());
    if (!print) fail("the size of ", name_of(claim), " was not given");
    merged_.value_sources.emplace_back(ranks_of(claim).front(), node_of(claim).array);
    const Dims shape{print->bytes};
    return add_array(
        dtype_named("uint8"), true,
        intern(Layout{shape, {Box::whole(shape)}, {holders}}, layouts_, out().layouts));
  }

  int add_tensor(const Claims& claims) {
    const DType& dtype = dtype_named(entry_of(claims.front()).dtype);
    const OpaqueBoxes opaque = find_opaque(claims);
    const int layout = layout_for(claims, dtype, opaque);
    if (!opaque.empty()) {
      const int array = add_array(dtype, false, layout);
      for (const Box& piece : out().layouts[layout].pieces) {
        out().arrays[array].opaque_bytes.push_back(opaque.contains(piece) ? opaque.at(piece) : 0);
      }
      return array;
    }
    // Tied only if it is so on every rank that has any of its elements.
    std::vector<std::tuple<int, int, int>> ties;
    for (const Claim& claim : claims) {
      const auto holds_any = [&](int rank) { return !boxes(claim, rank).empty(); };
      if (std::ranges::any_of(ranks_of(claim), holds_any)) {
        ties.emplace_back(claim.outline, claim.group, entry_of(claim).tie);
      }
    }
    if (ties.empty()) return add_array(dtype, false, layout);
    const auto [entry, is_new] = tied_.try_emplace(std::move(ties), kNone);
    if (is_new) entry->second = add_array(dtype, false, layout);
    return entry->second;
  }

  OpaqueBoxes find_opaque(const Claims& claims) {
    OpaqueBoxes opaque;
    if (!has_opaque_) return opaque;
    for (const Claim& claim : claims) {
      const int array = node_of(claim).array;
      for (const int rank : ranks_of(claim)) {
        const auto& listed = census_->holdings[rank].opaque_bytes;
        const auto found =
            std::ranges::lower_bound(listed, array, {}, [](const auto& one) { return one.first; });
        const bool is_listed = found != listed.end() && found->first == array;
        for (std::size_t i = 0; i < boxes(claim, rank).size(); ++i) {
          const std::int64_t bytes = is_listed ? found->second.at(i) : 0;
          if (opaque.emplace(boxes(claim, rank)[i], bytes).first->second == bytes) continue;
          fail("replicas of ", name_of(claim), " that should be equal differ in their class or ",
               "attributes on rank ", rank, "; give each rank's its own key");
        }
      }
    }
    std::erase_if(opaque, [](const auto& box) { return box.second == 0; });
    return opaque;
  }

  int layout_for(const Claims& claims, const DType& dtype, const OpaqueBoxes& opaque) {
    // Opaque boxes are cut in their own way, which no other tensor can reuse.
    std::vector<int> recipe{opaque.empty() ? static_cast<int>(dtype.size)
                                           : -static_cast<int>(out().nodes.size())};
    for (const Claim& claim : claims) {
      recipe.insert(recipe.end(), {claim.outline, claim.group, entry_of(claim).cut});
    }
    const auto [entry, is_new] = layout_by_recipe_.try_emplace(std::move(recipe), kNone);
    if (!is_new) return entry->second;

    HeldBoxes held;
    for (const Claim& claim : claims) {
      for (const int rank : ranks_of(claim)) {
        for (const Box& box : boxes(claim, rank)) held[box].push_back(rank);
      }
    }
    const Dims& shape = entry_of(claims.front()).shape;
    require_tiling(name_of(claims.front()), shape, held, out().world_size);
    const Layout layout = cut_into_pieces(
        shape, held, opaque, std::max<std::int64_t>(options_.piece_bytes / dtype.size, 1),
        [&](Ranks ranks) { return group_of(std::move(ranks)); });
    return entry->second = intern(layout, layouts_, out().layouts);
  }

  const Census* census_;
  MergeOptions options_;
  bool has_opaque_;
  std::vector<TreeIndex> trees_;
  Merged merged_;
  std::map<Ranks, int> groups_;
  std::map<std::vector<int>, int> unions_;
  std::map<Layout, int> layouts_;
  std::map<std::vector<int>, int> layout_by_recipe_;
  std::map<std::vector<std::tuple<int, int, int>>, int> tied_;
};

}  // namespace

Merged merge_states(const Census& census, const MergeOptions& options) {
  return Merger(census, options).run();
}

std::vector<int> find_sources(const State& state, const Manifest& manifest, int rank) {
  const TreeIndex tree(manifest.nodes);
  std::vector<int> sources(manifest.arrays.size(), kNone);
  std::vector<int> counterparts;
  for (const Node& node : state.nodes) {
    const auto require = [&](bool holds) {
      if (holds) return;
      fail("the plan does not store ",
           in_quotes(dotted_name(state.nodes, static_cast<int>(counterparts.size()))),
           " as it was declared; this is a bug in shardkeep");
    };
    int saved = 0;
    if (node.parent != kNone) {
      const int parent = counterparts[node.parent];
      saved = has_versions(manifest.nodes[parent].kind)
                  ? manifest.version_of(tree.children(parent), rank)
                  : tree.child(parent, node.key);
    }
    while (saved != kNone && manifest.nodes[saved].kind == NodeKind::Differs) {
      saved = manifest.version_of(tree.children(saved), rank);
    }
    require(saved != kNone && manifest.nodes[saved].kind == node.kind);
    const int array = manifest.nodes[saved].array;
    if (is_leaf(node.kind) || (array != kNone && manifest.holders_of({array, 0})[0] == rank)) {
      const LocalArray& local = state.arrays.at(node.array);
      require(local.dtype == manifest.arrays[array].dtype &&
              local.shape == manifest.layout_of(array).shape);
      if (local.holds_elements()) sources[array] = node.array;
    }
    counterparts.push_back(saved);
  }
  return sources;
}

}  // namespace shardkeep
