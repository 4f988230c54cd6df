#include "save/plan/description.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/crc32.h"
#include "base/limits.h"
#include "base/wire.h"

namespace shardkeep {
namespace {

std::vector<Box> distinct_boxes(const LocalArray& array) {
  std::vector<Box> boxes;
  for (const View& shard : array.shards) {
    if (!shard.box.empty()) boxes.push_back(shard.box);
  }
  std::ranges::sort(boxes);
  boxes.erase(std::ranges::unique(boxes).begin(), boxes.end());
  return boxes;
}

BoxFingerprints by_box(const LocalArray& array, const Fingerprints::value_type& by_shard) {
  BoxFingerprints prints;
  if (by_shard.empty()) return prints;
  const std::vector<Box> boxes = distinct_boxes(array);
  for (int box = 0; box < std::ssize(boxes); ++box) {
    for (std::size_t shard = 0; shard < by_shard.size(); ++shard) {
      const std::optional<Fingerprint>& print = by_shard[shard];
      if (!print || array.shards[shard].box != boxes[box]) continue;
      const std::pair entry(box, *print);
      if (std::ranges::count(prints, entry) == 0) prints.push_back(entry);
    }
  }
  return prints;
}

/// TreeSection::Entry::tie for each array.
std::vector<int> find_ties(const State& state) {
  std::vector<int> ties(state.arrays.size());
  std::unordered_map<std::string, int> first_with(state.arrays.size());
  int last = 0;
  for (const Node& node : state.nodes) {
    if (node.kind != NodeKind::Tensor) continue;
    std::string identity = state.arrays[node.array].identity();
    if (identity.empty()) continue;
    const auto [first, is_new] =
        first_with.try_emplace(std::move(identity += node.type), node.array);
    if (is_new) continue;
    if (ties[first->second] == 0) ties[first->second] = ++last;
    ties[node.array] = ties[first->second];
  }
  return ties;
}

/// The nodes of each section. One starts at a node by its name alone, so that all ranks cut alike
/// wherever their trees are alike. A few top-level subtrees are also kept apart from each other.
std::vector<std::vector<int>> cut_into_sections(const std::vector<Node>& nodes) {
  const auto is_subtree = [](const Node& node) { return node.parent == 0 && !is_leaf(node.kind); };
  const bool has_few_subtrees = std::ranges::count_if(nodes, is_subtree) <= limits::kSectionNodes;
  std::vector<std::vector<int>> sections{{0}};
  std::vector<std::uint32_t> name_crcs(nodes.size());
  std::vector<int> owners(nodes.size(), kNone);  // the section of a PerRank and all that is in it
  if (nodes.front().kind == NodeKind::PerRank) owners.front() = 0;
  bool follows_subtree = false;
  for (int i = 1; i < std::ssize(nodes); ++i) {
    const Node& node = nodes[i];
    if (owners[i] = owners[node.parent]; owners[i] != kNone) {
      sections[owners[i]].push_back(i);
      continue;
    }
    name_crcs[i] = crc32(bytes_of(node.key.text), name_crcs[node.parent]);
    const bool is_at_subtree = is_subtree(node) || (node.parent == 0 && follows_subtree);
    if (node.parent == 0) follows_subtree = is_subtree(node);
    if (name_crcs[i] % limits::kSectionNodes == 0 || (has_few_subtrees && is_at_subtree)) {
      sections.emplace_back();
    }
    sections.back().push_back(i);
    if (node.kind == NodeKind::PerRank) owners[i] = static_cast<int>(sections.size()) - 1;
  }
  return sections;
}

class Describer {
 public:
  Describer(const State& state, const Fingerprints& fingerprints)
      : state_(&state), fingerprints_(&fingerprints), ties_(find_ties(state)) {}

  DedupGather::Parts run() {
    DedupGather::Parts parts(1);
    for (const std::vector<int>& section : cut_into_sections(state_->nodes)) {
      for (const int node : section) add(node);
      parts.push_back(wire::encode(std::exchange(outline_, {})));
      parts.push_back(wire::encode(std::exchange(contents_, {})));
      containers_.clear();
    }
    parts.front() = wire::encode(cuts_);
    return parts;
  }

 private:
  /// Adds the node without its array, and first any container that leads to it and is missing.
  int add_bare(int number) {
    if (const auto known = containers_.find(number); known != containers_.end()) {
      return known->second;
    }
    const Node& node = state_->nodes[number];
    const int parent = node.parent == kNone ? kNone : add_bare(node.parent);
    const auto added = static_cast<int>(outline_.nodes.size());
    outline_.nodes.push_back({parent, node.key, node.kind, node.type, kNone, kNone, {}, node.note});
    if (!is_leaf(node.kind)) containers_.emplace(number, added);
    return added;
  }

  void add(int number) {
    const int added = add_bare(number);
    const Node& node = state_->nodes[number];
    if (node.array == kNone) return;
    outline_.nodes[added].array = static_cast<int>(outline_.arrays.size());
    contents_.fingerprints.push_back(
        by_box(state_->arrays[node.array], fingerprints_->at(node.array)));
    outline_.arrays.push_back(node.kind == NodeKind::Tensor ? entry_for(node.array)
                                                            : TreeSection::Entry{});
  }

  TreeSection::Entry entry_for(int number) {
    const LocalArray& array = state_->arrays[number];
    const auto [cut, is_new] =
        cut_numbers_.try_emplace({array.shape, distinct_boxes(array)}, cuts_.size());
    const std::vector<Box>& boxes = cut->first.second;
    if (is_new) cuts_.push_back(boxes);
    if (std::ranges::any_of(array.shards, &View::opaque_bytes)) {
      Dims& sizes = contents_.opaque_bytes.emplace_back(outline_.arrays.size(), Dims{}).second;
      for (const Box& box : boxes) {
        sizes.push_back(std::ranges::find(array.shards, box, &View::box)->opaque_bytes);
      }
    }
    return {std::string(array.has_dtype ? array.dtype->name : ""), array.shape, cut->second,
            ties_[number]};
  }

  const State* state_;
  const Fingerprints* fingerprints_;
  std::vector<int> ties_;
  LocalBoxes cuts_;
  std::map<std::pair<Dims, std::vector<Box>>, int> cut_numbers_;
  // Of the section under way:
  TreeSection outline_;
  SectionHashes contents_;
  std::map<int, int> containers_;
};

}  // namespace

const Dims* SectionHashes::opaque_bytes_of(int array) const {
  const auto found =
      std::ranges::lower_bound(opaque_bytes, array, {}, &std::pair<int, Dims>::first);
  return found != opaque_bytes.end() && found->first == array ? &found->second : nullptr;
}

std::vector<bool> find_values(const State& state) {
  std::vector<bool> is_value(state.arrays.size());
  for (const Node& node : state.nodes) {
    if (node.array != kNone) is_value[node.array] = node.kind != NodeKind::Tensor;
  }
  return is_value;
}

DedupGather::Parts describe(const State& state, const Fingerprints& fingerprints) {
  return Describer(state, fingerprints).run();
}

}  // namespace shardkeep
