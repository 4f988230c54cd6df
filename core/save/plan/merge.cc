#include "save/plan/merge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "base/advice.h"
#include "base/error.h"
#include "save/plan/layout.h"
#include "save/plan/versions.h"

namespace shardkeep {
namespace {

/// Some ranks have this node of this section at the place in the tree that is being merged.
struct Claim {
  int section;
  int node;
  int group;
};
using Claims = std::vector<Claim>;
/// Each TreeSection::Entry::tie of a tensor, with the group of ranks that have that.
using Ties = std::vector<std::pair<int, int>>;
/// Those, and the number of a version or kNone. Tied tensors have the same versions.
using TiedVersion = std::pair<Ties, int>;

template <typename T>
int intern(T item, std::map<T, int>& known, std::vector<T>& items) {
  const auto [entry, is_new] = known.try_emplace(std::move(item), static_cast<int>(items.size()));
  if (is_new) items.push_back(entry->first);
  return entry->second;
}

class Merger {
 public:
  Merger(const GatheredState& gathered, const MergeOptions& options)
      : gathered_(&gathered), options_(options), lone_groups_(gathered.cuts_of.size(), kNone) {}

  Merged run() {
    out().world_size = static_cast<int>(gathered_->cuts_of.size());
    Claims roots;
    for (const GatheredState::Section& section : gathered_->sections) {
      roots.push_back({static_cast<int>(roots.size()), 0, holder_set_of(section.ranks)});
      children_.push_back(list_children(section.outline.nodes));
      has_opaque_.push_back(std::ranges::any_of(section.distinct_contents, [&](int contents) {
        return !gathered_->contents[contents].opaque_bytes.empty();
      }));
    }
    merge(kNone, roots);
    // The groups of pipeline stages are meant to differ. They list other parameters.
    for (const auto& [groups, nodes] : differing_in_groups_) {
      const auto lists_parameters = [&](int node) {
        return out().nodes[node].key.text == "params";
      };
      if (std::ranges::any_of(nodes, lists_parameters)) continue;
      merged_.differing.insert(merged_.differing.end(), nodes.begin(), nodes.end());
    }
    if (options_.is_deduplicated) share_with_all();
    return std::move(merged_);
  }

 private:
  Manifest& out() { return merged_.manifest; }
  [[nodiscard]] const GatheredState::Section& section_of(const Claim& claim) const {
    return gathered_->sections[claim.section];
  }
  [[nodiscard]] const Node& node_of(const Claim& claim) const {
    return section_of(claim).outline.nodes[claim.node];
  }
  [[nodiscard]] const TreeSection::Entry& entry_of(const Claim& claim) const {
    return section_of(claim).outline.arrays.at(node_of(claim).array);
  }
  [[nodiscard]] const SectionHashes& contents_of(const Claim& claim, int rank) const {
    return gathered_->contents[section_of(claim).contents_of(rank)];
  }
  [[nodiscard]] const BoxFingerprints& fingerprints(const Claim& claim, int rank) const {
    return contents_of(claim, rank).fingerprints.at(node_of(claim).array);
  }
  [[nodiscard]] const std::vector<Box>& boxes(const Claim& claim, int rank) const {
    return gathered_->cuts[gathered_->cuts_of[rank]].at(entry_of(claim).cut);
  }
  [[nodiscard]] std::string name_of(const Claim& claim) const {
    return in_quotes(dotted_name(section_of(claim).outline.nodes, claim.node));
  }
  const Ranks& ranks_of(const Claim& claim) { return out().holder_sets[claim.group]; }

  int holder_set_of(Ranks ranks) {
    if (ranks.size() > 1) return intern(std::move(ranks), groups_, out().holder_sets);
    int& group = lone_groups_[ranks.front()];
    if (group == kNone) {
      group = static_cast<int>(out().holder_sets.size());
      out().holder_sets.push_back(std::move(ranks));
    }
    return group;
  }

  void share_with_all() {
    Ranks all(out().world_size);
    std::iota(all.begin(), all.end(), 0);
    const int group = holder_set_of(std::move(all));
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
        std::ranges::copy(out().holder_sets[part], std::back_inserter(all));
      }
      std::ranges::sort(all);
      all.erase(std::ranges::unique(all).begin(), all.end());
      entry->second = holder_set_of(std::move(all));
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
    Node& node = out().nodes.emplace_back(parent, first.key, kind);
    node.holders = holders_of(claims);
    if (!has_versions(kind)) node.type = first.type;
    if (!has_versions(kind) || first.kind == NodeKind::Tensor) node.note = first.note;
    return static_cast<int>(out().nodes.size()) - 1;
  }

  int add_differing(int parent, const Claims& claims) {
    const int node = add_node(parent, claims, NodeKind::Differs);
    int above = parent;
    while (above != kNone && out().nodes[above].note != kGroupsNote) {
      above = out().nodes[above].parent;
    }
    (above == kNone ? merged_.differing : differing_in_groups_[above]).push_back(node);
    return node;
  }

  /// Returns whether the lowest rank has every key that the merged subtree has.
  bool merge(int parent, Claims claims) {
    order(claims);
    std::vector<Claims> versions = split_by_kind(claims);
    if (versions.size() == 1 && is_leaf(node_of(claims.front()).kind)) {
      require_same_type(claims);
      if (!are_all_alike(claims)) {
        if (node_of(claims.front()).kind == NodeKind::Tensor) return add_versions(parent, claims);
        versions = split_values(claims);
      }
    }
    if (versions.size() == 1) return add(parent, claims);
    const int node = add_differing(parent, claims);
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
    const bool types_may_differ = options_.policy.keeps_unlike_tensors_per_rank &&
                                  claims.size() > 1 && std::ranges::all_of(claims, is_whole);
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

  static bool is_same_type(const TreeSection::Entry& a, const TreeSection::Entry& b) {
    return (a.dtype == b.dtype || a.dtype.empty() || b.dtype.empty()) && a.shape == b.shape;
  }

  /// The first claim that knows the dtype of its tensor.
  const Claim& typed(const Claims& claims) {
    const auto found = std::ranges::find_if(claims, [&](const Claim& claim) {
      return node_of(claim).kind != NodeKind::Tensor || !entry_of(claim).dtype.empty();
    });
    if (found == claims.end()) fail("no rank holds any shard of ", name_of(claims.front()));
    return *found;
  }

  void require_same_type(const Claims& claims) {
    const TreeSection::Entry& first = entry_of(typed(claims));
    for (const Claim& claim : claims) {
      const TreeSection::Entry& other = entry_of(claim);
      if (is_same_type(other, first)) continue;
      fail("ranks disagree on the shape or dtype of ", name_of(claim), ": rank ",
           ranks_of(typed(claims)).front(), " has ", first.dtype, " ", shape_text(first.shape),
           " but rank ", ranks_of(claim).front(), " has ", other.dtype, " ",
           shape_text(other.shape), advice(Advice::MarkPerRankOrSharded));
    }
  }

  /// Whether the fingerprints show no difference. It is a short cut that asks no single rank, and
  /// may say no although they are alike.
  bool are_all_alike(const Claims& claims) {
    const auto& first = fingerprints(claims.front(), ranks_of(claims.front()).front());
    return first.size() <= 1 && std::ranges::all_of(claims, [&](const Claim& claim) {
             const std::vector<int>& distinct = section_of(claim).distinct_contents;
             const auto is_alike = [&](int contents) {
               return gathered_->contents[contents].fingerprints.at(node_of(claim).array) == first;
             };
             return (first.empty() || distinct.size() <= ranks_of(claim).size()) &&
                    std::ranges::all_of(distinct, is_alike);
           });
  }

  std::vector<Claims> split_values(const Claims& claims) {
    std::map<BoxFingerprints, std::size_t> known;
    std::vector<std::map<std::size_t, Ranks>> ranks;  // by version, then by claim
    for (std::size_t i = 0; i < claims.size(); ++i) {
      for (const int rank : ranks_of(claims[i])) {
        const auto [entry, is_new] = known.try_emplace(fingerprints(claims[i], rank), known.size());
        if (is_new) ranks.emplace_back();
        ranks[entry->second][i].push_back(rank);
      }
    }
    if (ranks.size() == 1) return {claims};
    std::vector<Claims> versions(ranks.size());
    for (std::size_t version = 0; version < ranks.size(); ++version) {
      for (auto& [i, members] : ranks[version]) {
        versions[version].push_back(
            {claims[i].section, claims[i].node, holder_set_of(std::move(members))});
      }
    }
    return versions;
  }

  std::vector<TensorHolder> list_holders(const Claims& claims) {
    std::vector<TensorHolder> holders;
    for (const Claim& claim : claims) {
      for (const int rank : ranks_of(claim)) {
        holders.push_back({rank, &boxes(claim, rank), &fingerprints(claim, rank),
                           contents_of(claim, rank).opaque_bytes_of(node_of(claim).array)});
      }
    }
    std::ranges::sort(holders, {}, &TensorHolder::rank);
    return holders;
  }

  /// Adds a tensor whose replicas may differ.
  bool add_versions(int parent, const Claims& claims) {
    std::vector<TensorVersion> versions = split_into_versions(list_holders(claims));
    if (versions.size() == 1) return add(parent, claims);
    const int differs = add_differing(parent, claims);
    const Ties ties = find_ties(claims);
    for (int number = 0; number < std::ssize(versions); ++number) {
      TensorVersion& version = versions[number];
      const Claims own{{claims.front().section, claims.front().node, holder_set_of(version.ranks)}};
      const int node = add_node(differs, own, NodeKind::Tensor);
      const int layout = cut(typed(claims), std::move(version.held), version.opaque);
      const int array = add_elements(typed(claims), layout, version.opaque, {ties, number});
      out().nodes[node].array = array;
      for (const auto& [rank, copy] : version.later_copies) {
        merged_.local_copies.push_back({array, rank, copy});
      }
    }
    return true;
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
      const int array = add_value(lowest, holder_set_of({ranks_of(lowest).front()}));
      out().nodes[node].array = array;
    }
    return complete;
  }

  void add_each_rank(int node, const Claims& claims) {
    Claims versions;
    for (const Claim& claim : claims) {
      const int content = children_[claim.section][claim.node].at(0);
      for (const int rank : Ranks(ranks_of(claim))) {
        versions.push_back({claim.section, content, holder_set_of({rank})});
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
    const BoxFingerprints& prints = fingerprints(claim, ranks_of(claim).front());
    if (prints.empty()) fail("the size of ", name_of(claim), " was not given");
    merged_.value_sources.emplace_back(section_of(claim).contents_of(ranks_of(claim).front()),
                                       node_of(claim).array);
    return add_array(
        dtype_named("uint8"), true,
        intern(Layout::whole({prints[0].second.bytes}, holders), layouts_, out().layouts));
  }

  /// Adds a tensor that has one version.
  int add_tensor(const Claims& claims) {
    const Claim& first = typed(claims);
    const OpaqueBoxes opaque = find_opaque(claims);
    const int layout = layout_for(claims, opaque);
    // Before a comparison, either all holders of a tensor give fingerprints or none does.
    if (is_replicated_[layout] && fingerprints(first, ranks_of(first).front()).empty()) {
      merged_.has_unproved_replicas = true;
    }
    return add_elements(first, layout, opaque, {find_ties(claims), kNone});
  }

  /// Returns a new array, or that of the tensor which this one is tied to.
  int add_elements(const Claim& claim, int layout, const OpaqueBoxes& opaque, TiedVersion tie) {
    const DType& dtype = dtype_named(entry_of(claim).dtype);
    if (!opaque.empty()) {
      const int array = add_array(dtype, false, layout);
      for (const Box& piece : out().layouts[layout].pieces.boxes()) {
        out().arrays[array].opaque_bytes.push_back(opaque.contains(piece) ? opaque.at(piece) : 0);
      }
      return array;
    }
    if (tie.first.empty()) return add_array(dtype, false, layout);
    const auto [entry, is_new] = tied_.try_emplace(std::move(tie), kNone);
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
    // Replicas of another size are not equal, which their comparison will show.
    for (const TensorHolder& holder : list_holders(claims)) {
      for (std::size_t i = 0; holder.opaque_bytes != nullptr && i < holder.boxes->size(); ++i) {
        const std::int64_t bytes = holder.opaque_bytes->at(i);
        if (bytes > 0) opaque.emplace((*holder.boxes)[i], bytes);
      }
    }
    return opaque;
  }

  int layout_for(const Claims& claims, const OpaqueBoxes& opaque) {
    // Opaque boxes are cut in their own way, which no other tensor can reuse.
    Dims recipe{opaque.empty() ? dtype_named(entry_of(typed(claims)).dtype).size
                               : -std::ssize(out().nodes)};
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
    return entry->second = cut(typed(claims), std::move(held), opaque);
  }

  /// Returns the layout for these boxes of the claim's tensor.
  int cut(const Claim& claim, std::vector<HeldBox> held, const OpaqueBoxes& opaque) {
    const TreeSection::Entry& tensor = entry_of(claim);
    const std::int64_t elements = options_.piece_bytes / dtype_named(tensor.dtype).size;
    bool is_replicated = false;
    Layout layout = cut_into_pieces(
        {name_of(claim), out().world_size, tensor.shape, std::max<std::int64_t>(elements, 1)},
        std::move(held), opaque, [&](Ranks ranks) {
          is_replicated |= ranks.size() > 1;
          return holder_set_of(std::move(ranks));
        });
    const int number = intern(std::move(layout), layouts_, out().layouts);
    is_replicated_[number] = is_replicated;
    return number;
  }

  const GatheredState* gathered_;
  MergeOptions options_;
  std::vector<int> lone_groups_;  // by rank
  // By section:
  std::vector<bool> has_opaque_;
  std::vector<std::vector<std::vector<int>>> children_;
  Merged merged_;
  std::map<int, std::vector<int>> differing_in_groups_;  // by the node of an optimizer's groups
  std::map<Ranks, int> groups_;
  std::map<std::vector<int>, int> unions_;
  std::map<Layout, int> layouts_;
  std::map<Dims, int> layout_by_recipe_;
  std::map<int, bool> is_replicated_;  // by layout
  std::map<TiedVersion, int> tied_;
};

}  // namespace

Merged merge_states(const GatheredState& gathered, const MergeOptions& options) {
  return Merger(gathered, options).run();
}

}  // namespace shardkeep
