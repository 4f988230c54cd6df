#include "save/plan/description.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/crc32.h"
#include "base/limits.h"
#include "base/wire.h"

namespace shardkeep {
namespace {

/// Returns BoxList::boxes for an array.
std::vector<Box> distinct_boxes(const LocalArray& array) {
  std::vector<Box> boxes;
  for (const View& shard : array.shards) {
    if (!shard.box.empty()) boxes.push_back(shard.box);
  }
  std::ranges::sort(boxes);
  boxes.erase(std::ranges::unique(boxes).begin(), boxes.end());
  return boxes;
}

/// Turns fingerprints by shard into fingerprints by box.
BoxFingerprints by_box(const LocalArray& array, const ShardFingerprints& by_shard) {
  BoxFingerprints fingerprints;
  if (by_shard.empty()) return fingerprints;
  const std::vector<Box> boxes = distinct_boxes(array);
  for (int box = 0; box < std::ssize(boxes); ++box) {
    for (std::size_t shard = 0; shard < by_shard.size(); ++shard) {
      const std::optional<Fingerprint>& fingerprint = by_shard[shard];
      if (!fingerprint || array.shards[shard].box != boxes[box]) continue;
      const std::pair entry(box, *fingerprint);
      if (std::ranges::count(fingerprints, entry) == 0) fingerprints.push_back(entry);
    }
  }
  return fingerprints;
}

/// Returns TreeSection::Entry::tie for each array.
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

/// Returns the nodes of each section, by content-defined chunking: a section starts wherever a hash
/// of a node's name is a multiple of limits::kSectionNodes. So ranks cut alike wherever their trees
/// are alike, whatever keys come before. If the root has few subtrees, each of those also starts a
/// section. A PerRank is never cut.
std::vector<std::vector<int>> cut_into_sections(const std::vector<Node>& nodes) {
  const auto is_subtree = [](const Node& node) { return node.parent == 0 && !is_leaf(node.kind); };
  const bool has_few_subtrees = std::ranges::count_if(nodes, is_subtree) <= limits::kSectionNodes;
  std::vector<std::vector<int>> sections{{0}};
  std::vector<std::uint32_t> name_crcs(nodes.size());
  // For a PerRank and each node below it, the section of that PerRank.
  std::vector<int> per_rank_section(nodes.size(), kNone);
  if (nodes.front().kind == NodeKind::PerRank) per_rank_section.front() = 0;
  bool follows_subtree = false;
  for (int i = 1; i < std::ssize(nodes); ++i) {
    const Node& node = nodes[i];
    if (per_rank_section[i] = per_rank_section[node.parent]; per_rank_section[i] != kNone) {
      sections[per_rank_section[i]].push_back(i);
      continue;
    }
    name_crcs[i] = crc32(bytes_of(node.key.text), name_crcs[node.parent]);
    const bool is_at_subtree = is_subtree(node) || (node.parent == 0 && follows_subtree);
    if (node.parent == 0) follows_subtree = is_subtree(node);
    if (name_crcs[i] % limits::kSectionNodes == 0 || (has_few_subtrees && is_at_subtree)) {
      sections.emplace_back();
    }
    sections.back().push_back(i);
    if (node.kind == NodeKind::PerRank) per_rank_section[i] = static_cast<int>(sections.size()) - 1;
  }
  return sections;
}

/// Builds the result of describe(), a section at a time.
class Describer {
 public:
  Describer(const State& state, const Fingerprints& fingerprints)
      : state_(&state), fingerprints_(&fingerprints), ties_(find_ties(state)) {}

  DedupGather::Parts run(int world_size) {
    DedupGather::Parts parts(2);
    for (const std::vector<int>& section : cut_into_sections(state_->nodes)) {
      for (const int node : section) add(node);
      parts.push_back(wire::encode(std::exchange(section_, {})));
      parts.push_back(wire::encode(std::exchange(hashes_, {})));
      containers_.clear();
    }
    const LocalBoxes boxes = LocalBoxes::of(box_lists_, world_size);
    parts[0] = wire::encode(boxes.shares);
    parts[1] = wire::encode(boxes.patterns);
    return parts;
  }

 private:
  /// Adds a node of the state without its array, after any container that leads to it and that the
  /// section lacks. Returns the node's number in the section.
  int add_bare(int number) {
    if (const auto known = containers_.find(number); known != containers_.end()) {
      return known->second;
    }
    const Node& node = state_->nodes[number];
    const int parent = node.parent == kNone ? kNone : add_bare(node.parent);
    const auto added = static_cast<int>(section_.nodes.size());
    section_.nodes.push_back({.parent = parent,
                              .key = node.key,
                              .kind = node.kind,
                              .type = node.type,
                              .dcp_name = {},
                              .note = node.note});
    if (!is_leaf(node.kind)) containers_.emplace(number, added);
    return added;
  }

  /// Adds a node of the state with its array.
  void add(int number) {
    const int added = add_bare(number);
    const Node& node = state_->nodes[number];
    if (node.array == kNone) return;
    section_.nodes[added].array = static_cast<int>(section_.arrays.size());
    hashes_.fingerprints.push_back(
        by_box(state_->arrays[node.array], fingerprints_->at(node.array)));
    section_.arrays.push_back(node.kind == NodeKind::Tensor ? entry_for(node.array)
                                                            : TreeSection::Entry{});
  }

  /// Returns the entry for a tensor, and records its box list and the sizes of its opaque shards.
  TreeSection::Entry entry_for(int number) {
    const LocalArray& array = state_->arrays[number];
    const auto [list, is_new] = box_list_numbers_.try_emplace(
        {.shape = array.shape, .boxes = distinct_boxes(array)}, box_lists_.size());
    const std::vector<Box>& boxes = list->first.boxes;
    if (is_new) box_lists_.push_back(list->first);
    if (std::ranges::any_of(array.shards, &View::opaque_bytes)) {
      Dims& sizes = hashes_.opaque_bytes.emplace_back(section_.arrays.size(), Dims{}).second;
      for (const Box& box : boxes) {
        sizes.push_back(std::ranges::find(array.shards, box, &View::box)->opaque_bytes);
      }
    }
    return {.dtype = std::string(array.has_dtype ? array.dtype->name : ""),
            .shape = array.shape,
            .box_list = list->second,
            .tie = ties_[number]};
  }

  const State* state_;
  const Fingerprints* fingerprints_;
  std::vector<int> ties_;
  std::vector<BoxList> box_lists_;
  std::map<BoxList, int> box_list_numbers_;
  // The section that is being built:
  TreeSection section_;
  SectionHashes hashes_;
  std::map<int, int> containers_;  // from their numbers in the state to those in the section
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

DedupGather::Parts describe(const State& state, const Fingerprints& fingerprints, int world_size) {
  return Describer(state, fingerprints).run(world_size);
}

}  // namespace shardkeep
