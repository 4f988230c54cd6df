#include "plan/merge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "plan/layout.h"

namespace shardkeep {
namespace {

/// Some ranks have this node of this section at the place in the tree that is being merged.
struct Claim {
  int section;
  int node;
  int group;
};
using Claims = std::vector<Claim>;
/// Each Outline::Entry::tie of a tensor, with the group of ranks that have that.
using Ties = std::vector<std::pair<int, int>>;

template <typename T>
int intern(T item, std::map<T, int>& known, std::vector<T>& items) {
  const auto [entry, is_new] = known.try_emplace(std::move(item), static_cast<int>(items.size()));
  if (is_new) items.push_back(entry->first);
  return entry->second;
}

class Merger {
 public:
  Merger(const Census& census, const MergeOptions& options)
      : census_(&census), options_(options), lone_groups_(census.cuts_of.size(), kNone) {}

  Merged run() {
    out().world_size = static_cast<int>(census_->cuts_of.size());
    Claims roots;
    for (const Census::Section& section : census_->sections) {
      roots.push_back({static_cast<int>(roots.size()), 0, group_of(section.ranks)});
      children_.push_back(list_children(section.outline.nodes));
      has_opaque_.push_back(std::ranges::any_of(section.distinct_contents, [&](int contents) {
        return !census_->contents[contents].opaque_bytes.empty();
      }));
    }
    merge(kNone, roots);
    if (options_.is_deduplicated) share_with_all();
    return std::move(merged_);
  }

 private:
  Manifest& out() { return merged_.manifest; }
  [[nodiscard]] const Census::Section& section_of(const Claim& claim) const {
    return census_->sections[claim.section];
  }
  [[nodiscard]] const Node& node_of(const Claim& claim) const {
    return section_of(claim).outline.nodes[claim.node];
  }
  [[nodiscard]] const Outline::Entry& entry_of(const Claim& claim) const {
    return section_of(claim).outline.arrays.at(node_of(claim).array);
  }
  [[nodiscard]] const Contents& contents_of(const Claim& claim, int rank) const {
    return census_->contents[section_of(claim).contents_of(rank)];
  }
  [[nodiscard]] const std::optional<Fingerprint>& fingerprint(const Claim& claim, int rank) const {
    return contents_of(claim, rank).fingerprints.at(node_of(claim).array);
  }
  [[nodiscard]] const std::vector<Box>& boxes(const Claim& claim, int rank) const {
    return census_->cuts[census_->cuts_of[rank]].at(entry_of(claim).cut);
  }
  [[nodiscard]] std::string name_of(const Claim& claim) const {
    return in_quotes(dotted_name(section_of(claim).outline.nodes, claim.node));
  }
  const Ranks& ranks_of(const Claim& claim) { return out().groups[claim.group]; }

  int group_of(Ranks ranks) {
    if (ranks.size() > 1) return intern(std::move(ranks), groups_, out().groups);
    int& group = lone_groups_[ranks.front()];
    if (group == kNone) {
      group = static_cast<int>(out().groups.size());
      out().groups.push_back(std::move(ranks));
    }
    return group;
  }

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
    std::ranges::sort(parts);
    parts.erase(std::ranges::unique(parts).begin(), parts.end());
    const auto [entry, is_new] = unions_.try_emplace(std::move(parts), kNone);
    if (is_new) {
      Ranks all;
      for (const int part : entry->first) {
        std::ranges::copy(out().groups[part], std::back_inserter(all));
      }
      std::ranges::sort(all);
      all.erase(std::ranges::unique(all).begin(), all.end());
      entry->second = group_of(std::move(all));
    }
    return entry->second;
  }

  /// Every list of claims is kept so that its first claim has the lowest rank.
  void order(Claims& claims) {
    const auto place = [&](const Claim& claim) {
      return std::pair(ranks_of(claim).front(), claim.section);
    };
    if (!std::ranges::is_sorted(claims, {}, place)) std::ranges::sort(claims, {}, place);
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
             return boxes(claim, rank).size() == 1 && boxes(claim, rank).front() == whole;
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

  /// A short cut that asks no single rank. It may say no although they are.
  bool are_all_alike(const Claims& claims) {
    const auto& first = fingerprint(claims.front(), ranks_of(claims.front()).front());
    return std::ranges::all_of(claims, [&](const Claim& claim) {
      const std::vector<int>& distinct = section_of(claim).distinct_contents;
      return distinct.size() <= ranks_of(claim).size() &&
             std::ranges::all_of(distinct, [&](int contents) {
               return census_->contents[contents].fingerprints.at(node_of(claim).array) == first;
             });
    });
  }

  std::vector<Claims> split_by_contents(const Claims& claims) {
    require_same_type(claims);
    if (are_all_alike(claims)) return {claims};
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
            {claims[i].section, claims[i].node, group_of(std::move(members))});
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
    const Claim& lowest = claims.front();
    bool complete = true;
    for (const Claim& claim : claims) {
      for (const int child : children_[claim.section][claim.node]) {
        const Claim child_claim{claim.section, child, claim.group};
        const auto [entry, is_new] =
            by_key.try_emplace(node_of(child_claim).key.identity(), children.size());
        (is_new ? children.emplace_back() : children[entry->second]).push_back(child_claim);
        complete = complete && (!is_new || ranks_of(claim).front() == ranks_of(lowest).front());
      }
    }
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
      const int content = children_[claim.section][claim.node].at(0);
      for (const int rank : Ranks(ranks_of(claim))) {
        versions.push_back({claim.section, content, group_of({rank})});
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
    merged_.value_sources.emplace_back(section_of(claim).contents_of(ranks_of(claim).front()),
                                       node_of(claim).array);
    return add_array(dtype_named("uint8"), true,
                     intern(Layout::whole({print->bytes}, holders), layouts_, out().layouts));
  }

  int add_tensor(const Claims& claims) {
    const DType& dtype = dtype_named(entry_of(claims.front()).dtype);
    const OpaqueBoxes opaque = find_opaque(claims);
    const int layout = layout_for(claims, dtype, opaque);
    if (!opaque.empty()) {
      const int array = add_array(dtype, false, layout);
      for (const Box& piece : out().layouts[layout].pieces.boxes()) {
        out().arrays[array].opaque_bytes.push_back(opaque.contains(piece) ? opaque.at(piece) : 0);
      }
      return array;
    }
    Ties ties = find_ties(claims);
    if (ties.empty()) return add_array(dtype, false, layout);
    const auto [entry, is_new] = tied_.try_emplace(std::move(ties), kNone);
    if (is_new) entry->second = add_array(dtype, false, layout);
    return entry->second;
  }

  /// Empty unless it is tied on every rank that has any of its elements.
  Ties find_ties(const Claims& claims) {
    std::map<int, Claims> by_tie;
    for (const Claim& claim : claims) by_tie[entry_of(claim).tie].push_back(claim);
    if (by_tie.rbegin()->first == 0) return {};
    Ties ties;
    for (const auto& [tie, some] : by_tie) {
      if (tie != 0) ties.emplace_back(tie, holders_of(some));
    }
    for (const Claim& claim : by_tie[0]) {
      const auto holds_any = [&](int rank) { return !boxes(claim, rank).empty(); };
      if (std::ranges::any_of(ranks_of(claim), holds_any)) return {};
    }
    return ties;
  }

  OpaqueBoxes find_opaque(const Claims& claims) {
    OpaqueBoxes opaque;
    const auto may_have_any = [&](const Claim& claim) -> bool {
      return has_opaque_[claim.section];
    };
    if (std::ranges::none_of(claims, may_have_any)) return opaque;
    for (const Claim& claim : claims) {
      const int array = node_of(claim).array;
      for (const int rank : ranks_of(claim)) {
        const auto& listed = contents_of(claim, rank).opaque_bytes;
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
    Dims recipe{opaque.empty() ? dtype.size : -std::ssize(out().nodes)};
    // A rank has one shape under each cut.
    for (const Claim& claim : claims) {
      recipe.insert(recipe.end(), {claim.group, entry_of(claim).cut});
    }
    const auto [entry, is_new] = layout_by_recipe_.try_emplace(std::move(recipe), kNone);
    if (!is_new) return entry->second;
    std::vector<HeldBox> held;
    for (const Claim& claim : claims) {
      for (const int rank : ranks_of(claim)) {
        for (const Box& box : boxes(claim, rank)) held.emplace_back(&box, rank);
      }
    }
    Layout layout = cut_into_pieces(
        {name_of(claims.front()), out().world_size, entry_of(claims.front()).shape,
         std::max<std::int64_t>(options_.piece_bytes / dtype.size, 1)},
        std::move(held), opaque, [&](Ranks ranks) { return group_of(std::move(ranks)); });
    return entry->second = intern(std::move(layout), layouts_, out().layouts);
  }

  const Census* census_;
  MergeOptions options_;
  std::vector<int> lone_groups_;  // by rank
  // By section:
  std::vector<bool> has_opaque_;
  std::vector<std::vector<std::vector<int>>> children_;
  Merged merged_;
  std::map<Ranks, int> groups_;
  std::map<std::vector<int>, int> unions_;
  std::map<Layout, int> layouts_;
  std::map<Dims, int> layout_by_recipe_;
  std::map<Ties, int> tied_;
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
