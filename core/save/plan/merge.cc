#include "save/plan/merge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include "base/advice.h"
#include "base/error.h"
#include "save/plan/layout_table.h"
#include "save/plan/versions.h"

namespace shardkeep {
namespace {

/// A node of a gathered section, with the ranks that have it. Each node of the manifest is merged
/// from the input nodes that lie at the same place in their trees.
struct InputNode {
  int section;
  int node;
  int holder_set;
};
using InputNodes = std::vector<InputNode>;

/// Each TreeSection::Entry::tie of a tensor, with the holder set of the ranks that gave that
/// number. Two tensors are tied on all ranks if these lists are equal.
using Ties = std::vector<std::pair<int, int>>;
/// A tensor's ties, and the number of one of its versions or kNone. Tied tensors have the same
/// versions, and share an array for each.
using TiedVersion = std::pair<Ties, int>;

/// Makes room for so many more items, and for some that follow them, but not past a tree's limit.
void reserve_more(auto& items, std::size_t count) {
  const std::size_t needed = std::min<std::size_t>(items.size() + count, limits::kEntries);
  if (needed > items.capacity()) items.reserve(needed + items.size());
}

/// Returns a result whose manifest has its world size and nothing else.
MergeResult empty_result(int world_size) {
  MergeResult result;
  result.manifest.world_size = world_size;
  return result;
}

/// Walks the sections of all ranks together, from the root down, and appends to the manifest.
///
/// merge() takes the input nodes at one place. If they are alike, add() makes one node of them, and
/// calls merge() for each child. Otherwise they become the versions of a Differs node. The work is
/// done once for each distinct section, and looks at single ranks only where those may differ.
class Merger {
 public:
  Merger(const GatheredState& gathered, const MergeOptions& options)
      : gathered_(&gathered),
        options_(options),
        merged_(empty_result(gathered.world_size())),
        holder_sets_(merged_.manifest),
        layouts_(merged_.manifest, holder_sets_, gathered) {}

  MergeResult run() {
    InputNodes roots;
    for (const GatheredState::Section& section : gathered_->sections) {
      roots.push_back({.section = static_cast<int>(roots.size()),
                       .node = 0,
                       .holder_set = holder_sets_.number_of(section.ranks)});
      children_.push_back(list_children(section.tree.nodes));
      has_opaque_.push_back(std::ranges::any_of(section.distinct_hashes, [&](int hashes) {
        return !gathered_->hashes[hashes].opaque_bytes.empty();
      }));
    }
    merge(kNone, roots);
    // The optimizers of pipeline stages list other parameters, so their parameter groups are meant
    // to differ. Any other difference in those groups gets the warning.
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

  // Look-ups for an input node. Those with a `rank` require one of its holder set.
  [[nodiscard]] const GatheredState::Section& section_of(const InputNode& input) const {
    return gathered_->sections[input.section];
  }
  [[nodiscard]] const Node& node_of(const InputNode& input) const {
    return section_of(input).tree.nodes[input.node];
  }
  [[nodiscard]] const TreeSection::Entry& entry_of(const InputNode& input) const {
    return section_of(input).tree.arrays.at(node_of(input).array);
  }
  [[nodiscard]] const SectionHashes& hashes_of(const InputNode& input, int rank) const {
    return gathered_->hashes[section_of(input).hashes_of(rank)];
  }
  [[nodiscard]] const BoxFingerprints& fingerprints(const InputNode& input, int rank) const {
    return hashes_of(input, rank).fingerprints.at(node_of(input).array);
  }
  [[nodiscard]] std::vector<Box> boxes(const InputNode& input, int rank) const {
    const HeldPatterns held = gathered_->held_by(rank, entry_of(input).box_list);
    return expand_boxes(*held.patterns, *held.shares, entry_of(input).shape);
  }
  [[nodiscard]] std::string key_of(const InputNode& input) const {
    return dotted_name(section_of(input).tree.nodes, input.node);
  }
  /// Adding a holder set to the manifest invalidates the result.
  const Ranks& ranks_of(const InputNode& input) { return out().holder_sets[input.holder_set]; }

  /// Records every node, apart from versions, as held by all ranks. See MergeOptions.
  void share_with_all() {
    Ranks all(out().world_size);
    std::iota(all.begin(), all.end(), 0);
    const int holder_set = holder_sets_.number_of(std::move(all));
    for (Node& node : out().nodes) {
      if (node.parent == kNone || !has_versions(out().nodes[node.parent].kind)) {
        node.holders = holder_set;
      }
    }
  }

  /// Returns the holder set of all the ranks that have any of these input nodes.
  int union_of_holders(const InputNodes& inputs) {
    if (inputs.size() == 1) return inputs.front().holder_set;
    std::vector<int> parts;
    for (const InputNode& input : inputs) parts.push_back(input.holder_set);
    return holder_sets_.union_of(std::move(parts));
  }

  /// Sorts input nodes by their lowest rank. The functions below rely on that order.
  void sort_by_rank(InputNodes& inputs) {
    const auto place = [&](const InputNode& input) {
      return std::pair(ranks_of(input).front(), input.section);
    };
    if (!std::ranges::is_sorted(inputs, {}, place)) std::ranges::sort(inputs, {}, place);
  }

  /// Appends a node for these inputs, without array or children, and returns its number.
  int add_node(int parent, const InputNodes& inputs, NodeKind kind) {
    const Node& first = node_of(inputs.front());
    Node& node = out().nodes.emplace_back(parent, first.key, kind);
    node.holders = union_of_holders(inputs);
    if (!has_versions(kind)) node.type = first.type;
    if (!has_versions(kind) || first.kind == NodeKind::Tensor) node.note = first.note;
    return static_cast<int>(out().nodes.size()) - 1;
  }

  /// Appends a Differs node, whose children will be the versions, and notes it for the warning.
  int add_differing(int parent, const InputNodes& inputs) {
    const int node = add_node(parent, inputs, NodeKind::Differs);
    int above = parent;
    while (above != kNone && out().nodes[above].note != kGroupsNote) {
      above = out().nodes[above].parent;
    }
    (above == kNone ? merged_.differing : differing_in_groups_[above]).push_back(node);
    return node;
  }

  /// Merges the input nodes at one place into a subtree below `parent`. Returns whether the lowest
  /// rank has every key of that subtree, as do add(), add_children() and add_versions().
  bool merge(int parent, InputNodes inputs) {
    // A node of a single rank has one version, unless it is a tensor, whose devices may differ.
    const InputNode& first = inputs.front();
    if (inputs.size() == 1 && ranks_of(first).size() == 1 &&
        node_of(first).kind != NodeKind::Tensor) {
      return add(parent, inputs);
    }
    sort_by_rank(inputs);
    std::vector<InputNodes> versions = split_by_kind(inputs);
    if (versions.size() == 1 && is_leaf(node_of(inputs.front()).kind)) {
      require_same_type(inputs);
      if (!are_all_alike(inputs)) {
        if (node_of(inputs.front()).kind == NodeKind::Tensor) return add_versions(parent, inputs);
        versions = split_values(inputs);
      }
    }
    if (versions.size() == 1) return add(parent, inputs);
    const int node = add_differing(parent, inputs);
    const bool complete = merge(node, versions.front());
    for (std::size_t i = 1; i < versions.size(); ++i) merge(node, versions[i]);
    return complete;
  }

  /// Returns whether the node is a tensor that each of its ranks holds whole.
  bool is_whole_tensor(const InputNode& input) {
    if (node_of(input).kind != NodeKind::Tensor) return false;
    return Box::whole(entry_of(input).shape).empty() ||
           std::ranges::all_of(ranks_of(input), [&](int rank) {
             const PatternList& held = *gathered_->held_by(rank, entry_of(input).box_list).patterns;
             return held.size() == 1 &&
                    std::ranges::count(held.front(), kWholeAxis) == std::ssize(held.front());
           });
  }

  /// Splits input nodes into versions by their NodeKind. If the policy allows, whole tensors are
  /// also split by shape and dtype, which would otherwise be an error.
  std::vector<InputNodes> split_by_kind(const InputNodes& inputs) {
    const auto is_whole = [&](const InputNode& input) { return is_whole_tensor(input); };
    const bool types_may_differ = options_.policy.keeps_unlike_tensors_per_rank &&
                                  inputs.size() > 1 && std::ranges::all_of(inputs, is_whole);
    std::vector<InputNodes> versions;
    for (const InputNode& input : inputs) {
      const auto version = std::ranges::find_if(versions, [&](const InputNodes& all) {
        return node_of(all[0]).kind == node_of(input).kind &&
               (!types_may_differ || is_same_type(entry_of(all[0]), entry_of(input)));
      });
      (version == versions.end() ? versions.emplace_back() : *version).push_back(input);
    }
    return versions;
  }

  static bool is_same_type(const TreeSection::Entry& a, const TreeSection::Entry& b) {
    return (a.dtype == b.dtype || a.dtype.empty() || b.dtype.empty()) && a.shape == b.shape;
  }

  /// Returns the first input node that knows the dtype of its tensor. Throws if none does.
  const InputNode& first_with_dtype(const InputNodes& inputs) {
    const auto found = std::ranges::find_if(inputs, [&](const InputNode& input) {
      return node_of(input).kind != NodeKind::Tensor || !entry_of(input).dtype.empty();
    });
    if (found == inputs.end()) {
      const std::string key = key_of(inputs.front());
      fail({.code = ErrorCode::Mismatch, .key = key}, "no rank holds any shard of ",
           in_quotes(key));
    }
    return *found;
  }

  void require_same_type(const InputNodes& inputs) {
    const TreeSection::Entry& first = entry_of(first_with_dtype(inputs));
    for (const InputNode& input : inputs) {
      const TreeSection::Entry& other = entry_of(input);
      if (is_same_type(other, first)) continue;
      fail({.code = ErrorCode::Mismatch, .key = key_of(input)},
           "ranks disagree on the shape or dtype of ", in_quotes(key_of(input)), ": rank ",
           ranks_of(first_with_dtype(inputs)).front(), " has ", first.dtype, " ",
           shape_text(first.shape), " but rank ", ranks_of(input).front(), " has ", other.dtype,
           " ", shape_text(other.shape), advice(Advice::MarkPerRankOrSharded));
    }
  }

  /// Returns true if the fingerprints of a leaf show no difference. This short cut looks at the
  /// distinct SectionHashes and not at each rank, so it may return false for ranks that are alike.
  bool are_all_alike(const InputNodes& inputs) {
    const auto& first = fingerprints(inputs.front(), ranks_of(inputs.front()).front());
    return first.size() <= 1 && std::ranges::all_of(inputs, [&](const InputNode& input) {
             const std::vector<int>& distinct = section_of(input).distinct_hashes;
             const auto is_alike = [&](int hashes) {
               return gathered_->hashes[hashes].fingerprints.at(node_of(input).array) == first;
             };
             return (first.empty() || distinct.size() <= ranks_of(input).size()) &&
                    std::ranges::all_of(distinct, is_alike);
           });
  }

  /// Splits the ranks that have a value into versions, by its fingerprint.
  std::vector<InputNodes> split_values(const InputNodes& inputs) {
    std::map<BoxFingerprints, std::size_t> known;
    std::vector<std::map<std::size_t, Ranks>> ranks;  // by version, then by input
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      for (const int rank : ranks_of(inputs[i])) {
        const auto [entry, is_new] = known.try_emplace(fingerprints(inputs[i], rank), known.size());
        if (is_new) ranks.emplace_back();
        ranks[entry->second][i].push_back(rank);
      }
    }
    if (ranks.size() == 1) return {inputs};
    std::vector<InputNodes> versions(ranks.size());
    for (std::size_t version = 0; version < ranks.size(); ++version) {
      for (auto& [i, members] : ranks[version]) {
        versions[version].push_back({.section = inputs[i].section,
                                     .node = inputs[i].node,
                                     .holder_set = holder_sets_.number_of(std::move(members))});
      }
    }
    return versions;
  }

  /// Returns what each rank holds of a tensor, in the order of the ranks.
  std::vector<TensorHolder> list_holders(const InputNodes& inputs) {
    std::vector<TensorHolder> holders;
    for (const InputNode& input : inputs) {
      for (const int rank : ranks_of(input)) {
        holders.push_back(
            {.rank = rank,
             .boxes = boxes(input, rank),
             .fingerprints = &fingerprints(input, rank),
             .opaque_bytes = hashes_of(input, rank).opaque_bytes_of(node_of(input).array)});
      }
    }
    std::ranges::sort(holders, {}, &TensorHolder::rank);
    return holders;
  }

  /// Adds a tensor whose replicas may differ: as a Differs node with a tensor for each version, or
  /// as a plain tensor if there proves to be one version.
  bool add_versions(int parent, const InputNodes& inputs) {
    const std::vector<TensorHolder> holders = list_holders(inputs);
    std::vector<TensorVersion> versions = split_into_versions(holders);
    if (versions.size() == 1) return add(parent, inputs);
    const int differs = add_differing(parent, inputs);
    const Ties ties = find_ties(inputs);
    for (int number = 0; number < std::ssize(versions); ++number) {
      TensorVersion& version = versions[number];
      const InputNodes version_input{{.section = inputs.front().section,
                                      .node = inputs.front().node,
                                      .holder_set = holder_sets_.number_of(version.ranks)}};
      const int node = add_node(differs, version_input, NodeKind::Tensor);
      const int layout = layouts_.for_boxes(tensor_of(first_with_dtype(inputs), version.opaque),
                                            std::move(version.held));
      const int array =
          add_elements(first_with_dtype(inputs), layout, version.opaque, {ties, number});
      out().nodes[node].array = array;
      for (const auto& [rank, index] : version.later_replicas) {
        merged_.local_replicas.push_back({.array = array, .rank = rank, .index = index});
      }
    }
    return true;
  }

  /// Adds one node, and all below it, for input nodes that are alike.
  bool add(int parent, const InputNodes& inputs) {
    const NodeKind kind = node_of(inputs.front()).kind;
    const int node = add_node(parent, inputs, kind);
    if (is_container(kind)) return add_children(node, inputs);
    if (kind == NodeKind::PerRank) {
      add_each_rank(node, inputs);
    } else {
      const int array = kind == NodeKind::Tensor
                            ? add_tensor(inputs)
                            : add_value(inputs.front(), union_of_holders(inputs));
      out().nodes[node].array = array;
    }
    return true;
  }

  /// Merges the children of a container key by key. The keys come in the lowest rank's order, and
  /// then those that only later ranks have.
  bool add_children(int node, const InputNodes& inputs) {
    std::vector<InputNodes> children;
    std::unordered_map<std::string, std::size_t> by_key;
    const InputNode& lowest = inputs.front();
    bool complete = true;
    for (const InputNode& input : inputs) {
      for (const int child : children_[input.section][input.node]) {
        const InputNode child_input{
            .section = input.section, .node = child, .holder_set = input.holder_set};
        if (inputs.size() == 1) {
          children.push_back({child_input});
          continue;
        }
        const auto [entry, is_new] =
            by_key.try_emplace(node_of(child_input).key.identity(), children.size());
        (is_new ? children.emplace_back() : children[entry->second]).push_back(child_input);
        complete = complete && (!is_new || ranks_of(input).front() == ranks_of(lowest).front());
      }
    }
    for (InputNodes& child : children) complete = merge(node, std::move(child)) && complete;
    // A container may also be stored whole, as one value (see Node::array). Stock DCP's converter
    // lets that value override the container's keys, so one that lacks the keys of other ranks is
    // left out.
    if (complete && node_of(lowest).array != kNone) {
      const int array = add_value(lowest, holder_sets_.number_of_lone(ranks_of(lowest).front()));
      out().nodes[node].array = array;
    }
    return complete;
  }

  /// Gives a PerRank node one child for each rank, however alike the ranks are.
  void add_each_rank(int node, const InputNodes& inputs) {
    InputNodes versions;
    for (const InputNode& input : inputs) {
      const int content = children_[input.section][input.node].at(0);
      for (const int rank : Ranks(ranks_of(input))) {
        versions.push_back({.section = input.section,
                            .node = content,
                            .holder_set = holder_sets_.number_of_lone(rank)});
      }
    }
    sort_by_rank(versions);
    const auto arrays_before = out().arrays.size();
    merge(node, {versions.front()});
    // The other ranks' versions are likely to be as large, and there may be thousands.
    reserve_more(out().nodes, (out().nodes.size() - node - 1) * (versions.size() - 1));
    reserve_more(out().arrays, (out().arrays.size() - arrays_before) * (versions.size() - 1));
    for (const InputNode& version : versions | std::views::drop(1)) merge(node, {version});
  }

  int add_array(const DType& dtype, bool is_value, int layout) {
    out().arrays.push_back({.dtype = &dtype, .is_value = is_value, .layout = layout});
    return static_cast<int>(out().arrays.size()) - 1;
  }

  /// Adds the array for a value, with the size that it has on the input node's lowest rank.
  int add_value(const InputNode& input, int holders) {
    const BoxFingerprints& given = fingerprints(input, ranks_of(input).front());
    if (given.empty()) {
      fail({.code = ErrorCode::Other, .key = key_of(input)}, "the size of ",
           in_quotes(key_of(input)), " was not given");
    }
    merged_.value_sources.emplace_back(section_of(input).hashes_of(ranks_of(input).front()),
                                       node_of(input).array);
    return add_array(*byte_dtype_, /*is_value=*/true,
                     layouts_.for_value(given[0].second.bytes, holders));
  }

  /// Adds the array for a tensor that has one version.
  int add_tensor(const InputNodes& inputs) {
    const InputNode& first = first_with_dtype(inputs);
    const OpaqueBoxes opaque = find_opaque(inputs);
    LayoutTable::BoxSources sources;
    for (const InputNode& input : inputs) {
      sources.push_back({.holder_set = input.holder_set, .box_list = entry_of(input).box_list});
    }
    const int layout = layouts_.for_tensor(tensor_of(first, opaque), sources);
    // Before a comparison, either all holders of a tensor give fingerprints or none does.
    if (layouts_.is_replicated(layout) && fingerprints(first, ranks_of(first).front()).empty()) {
      merged_.has_uncompared_replicas = true;
    }
    return add_elements(first, layout, opaque, {find_ties(inputs), kNone});
  }

  /// Returns a new array with this layout, or the array of a tensor that this one is tied to.
  int add_elements(const InputNode& input, int layout, const OpaqueBoxes& opaque, TiedVersion tie) {
    const DType& dtype = dtype_named(entry_of(input).dtype);
    if (!opaque.empty()) {
      const int array = add_array(dtype, /*is_value=*/false, layout);
      for (const Box& piece : out().layouts[layout].pieces.boxes()) {
        out().arrays[array].opaque_bytes.push_back(opaque.contains(piece) ? opaque.at(piece) : 0);
      }
      return array;
    }
    if (tie.first.empty()) return add_array(dtype, /*is_value=*/false, layout);
    const auto [entry, is_new] = tied_.try_emplace(std::move(tie), kNone);
    if (is_new) entry->second = add_array(dtype, /*is_value=*/false, layout);
    return entry->second;
  }

  /// Returns a tensor's ties, which are empty unless it is tied on every rank that has any of its
  /// elements.
  Ties find_ties(const InputNodes& inputs) {
    std::map<int, InputNodes> by_tie;
    for (const InputNode& input : inputs) by_tie[entry_of(input).tie].push_back(input);
    if (by_tie.rbegin()->first == 0) return {};
    Ties ties;
    for (const auto& [tie, some] : by_tie) {
      if (tie != 0) ties.emplace_back(tie, union_of_holders(some));
    }
    for (const InputNode& input : by_tie[0]) {
      const auto holds_any = [&](int rank) { return !boxes(input, rank).empty(); };
      if (std::ranges::any_of(ranks_of(input), holds_any)) return {};
    }
    return ties;
  }

  /// Returns the tensor's opaque boxes, each with the size that its lowest holder gave.
  OpaqueBoxes find_opaque(const InputNodes& inputs) {
    OpaqueBoxes opaque;
    const auto may_have_any = [&](const InputNode& input) -> bool {
      return has_opaque_[input.section];
    };
    if (std::ranges::none_of(inputs, may_have_any)) return opaque;
    // Replicas of another size are not equal, which their comparison will show.
    for (const TensorHolder& holder : list_holders(inputs)) {
      for (std::size_t i = 0; holder.opaque_bytes != nullptr && i < holder.boxes.size(); ++i) {
        const std::int64_t bytes = holder.opaque_bytes->at(i);
        if (bytes > 0) opaque.emplace(holder.boxes[i], bytes);
      }
    }
    return opaque;
  }

  /// Returns what the table of layouts needs to know of an input node's tensor.
  LayoutTable::Tensor tensor_of(const InputNode& input, const OpaqueBoxes& opaque) {
    const TreeSection::Entry& tensor = entry_of(input);
    const std::int64_t elements = options_.piece_bytes / dtype_named(tensor.dtype).size;
    return {.shape = &tensor.shape,
            .max_elements = std::max<std::int64_t>(elements, 1),
            .opaque = &opaque,
            .key = [this, &input] { return key_of(input); }};
  }

  const GatheredState* gathered_;
  MergeOptions options_;
  MergeResult merged_;
  HolderSetTable holder_sets_;
  LayoutTable layouts_;
  const DType* byte_dtype_ = &dtype_named("uint8");
  /// The arrays of tied tensors.
  std::map<TiedVersion, int> tied_;
  /// Differs nodes within an optimizer's parameter groups, by the node of those groups.
  std::map<int, std::vector<int>> differing_in_groups_;

  // For each gathered section:
  std::vector<bool> has_opaque_;
  std::vector<std::vector<std::vector<int>>> children_;
};

}  // namespace

MergeResult merge_states(const GatheredState& gathered, const MergeOptions& options) {
  return Merger(gathered, options).run();
}

}  // namespace shardkeep
