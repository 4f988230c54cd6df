#include "load/map/layout_map.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "load/map/moments.h"
#include "load/map/tree_editor.h"

namespace shardkeep {
namespace {

/// The nodes of mappable_tensors(), each with its dotted name.
std::vector<std::pair<std::string, int>> mappable_nodes(const Manifest& manifest) {
  const std::vector<Node>& nodes = manifest.nodes;
  const std::vector<int> optimizers = find_optimizers(nodes);
  std::vector<bool> is_version(nodes.size());
  std::unordered_map<std::string, int> uses;
  std::vector<std::pair<std::string, int>> found;
  for (int i = 1; i < std::ssize(nodes); ++i) {
    const int parent = nodes[i].parent;
    is_version[i] = is_version[parent] || has_versions(nodes[parent].kind);
    if (nodes[i].kind != NodeKind::Tensor || is_version[i] || optimizers[i] != kNone) continue;
    const Array& array = manifest.arrays[nodes[i].array];
    if (array.is_readable()) ++uses[found.emplace_back(dotted_name(nodes, i), i).first];
  }
  std::erase_if(found, [&](const auto& one) { return uses[one.first] > 1; });
  return found;
}

void require_whole(const std::string& name, const MappedTensor& tensor) {
  const ErrorDetails details{.code = ErrorCode::Usage, .key = name};
  if (!tensor.fault.empty()) {
    fail(details, "the layout map leaves ", tensor.fault, " of ", in_quotes(name),
         "; give each element exactly one source");
  }
  if (tensor.dtype == nullptr) {
    fail(details, "the layout map makes ", in_quotes(name),
         " of no saved tensor, so it has no dtype; leave it out of the map");
  }
}

/// What the mappable nodes have made of each stored array.
struct ArrayUse {
  /// The first node that has elements of it.
  int node = kNone;
  int names = 0;
  bool is_chosen = false;
};

/// Replaces the mappable nodes of one tree.
class WeightMapper {
 public:
  explicit WeightMapper(TreeEditor& editor) : editor_(&editor) {
    for (auto& [name, node] : mappable_nodes(editor.manifest())) {
      const MappedTensor tensor = editor.manifest().as_mapped(editor.node(node).array, name);
      for (const int array : tensor.arrays()) {
        ArrayUse& use = uses_[array];
        if (use.names++ == 0) use.node = node;
        use.is_chosen = use.is_chosen || !editor.node(node).is_left_out;
      }
      change_.before.push_back({.name = name, .node = node, .array = editor.node(node).array});
      inputs_.emplace(std::move(name), change_.before.size() - 1);
    }
  }

  WeightChange run(const NamedTensors& outputs) {
    std::vector<const NamedTensors::value_type*> changed;
    std::set<std::string_view> names;
    for (const auto& output : outputs) {
      require_whole(output.first, output.second);
      names.insert(output.first);
      if (!keep_if_unchanged(output.first, output.second)) changed.push_back(&output);
    }
    for (const WeightChange::Before& input : change_.before) {
      if (!names.contains(input.name)) editor_->drop(input.node);
    }
    for (const auto* output : changed) add(output->first, output->second);
    return std::move(change_);
  }

 private:
  bool keep_if_unchanged(const std::string& name, const MappedTensor& tensor) {
    const auto found = inputs_.find(name);
    if (found == inputs_.end()) return false;
    WeightChange::Before& input = change_.before[found->second];
    input.is_unchanged = tensor.is_same_as(editor_->manifest().as_mapped(input.array, name));
    if (input.is_unchanged) editor_->claim(input.array);
    return input.is_unchanged;
  }

  void add(const std::string& name, const MappedTensor& tensor) {
    const std::vector<int> sources = tensor.arrays();
    const auto [array, is_first] = array_for(tensor, sources);
    int node = kNone;
    if (const auto input = inputs_.find(name); input != inputs_.end()) {
      node = change_.before[input->second].node;
    } else {
      // An empty tensor has no source, and is like a node that all ranks saved: the root.
      Node like = editor_->node(sources.empty() ? 0 : uses_.at(sources.front()).node);
      like.kind = NodeKind::Tensor;
      like.is_left_out =
          std::ranges::any_of(sources, [&](int one) { return !uses_.at(one).is_chosen; });
      node = editor_->add_named(name, std::move(like));
    }
    editor_->node(node).array = array;
    if (is_first) change_.after.push_back({.name = name, .node = node, .tensor = &tensor});
  }

  /// The array of a new tensor, and whether it is the first to have that. Tensors that are made
  /// alike from tied ones are tied too.
  std::pair<int, bool> array_for(const MappedTensor& tensor, const std::vector<int>& sources) {
    const bool is_tied = !sources.empty() && uses_.at(sources.front()).names > 1;
    for (const auto& [earlier, array] : is_tied ? tied_ : decltype(tied_){}) {
      if (earlier->is_same_as(tensor)) return {array, false};
    }
    const int array = editor_->array_for(tensor);
    if (is_tied) tied_.emplace_back(&tensor, array);
    return {array, true};
  }

  TreeEditor* editor_;
  WeightChange change_;
  /// Positions in `change_.before`, by name.
  std::unordered_map<std::string, std::size_t> inputs_;
  std::map<int, ArrayUse> uses_;
  std::vector<std::pair<const MappedTensor*, int>> tied_;
};

}  // namespace

std::vector<int> find_optimizers(const std::vector<Node>& nodes) {
  std::vector<int> optimizers(nodes.size(), kNone);
  for (const Node& node : nodes) {
    // torch can also flatten an optimizer's state, to keys such as "param_groups.NAME.lr".
    if (node.key.text == "param_groups" || node.key.text.starts_with("param_groups."))
      optimizers[node.parent] = node.parent;
  }
  for (std::size_t i = 1; i < nodes.size(); ++i) {
    if (optimizers[i] == kNone) optimizers[i] = optimizers[nodes[i].parent];
  }
  return optimizers;
}

NamedTensors mappable_tensors(const Manifest& manifest) {
  NamedTensors tensors;
  for (const auto& [name, node] : mappable_nodes(manifest))
    tensors.emplace_back(name, manifest.as_mapped(manifest.nodes[node].array, name));
  return tensors;
}

void apply_layout_map(Manifest& manifest, const NamedTensors& outputs,
                      const ArrayComparer& compare) {
  const std::vector<int> optimizers = find_optimizers(manifest.nodes);
  TreeEditor editor(manifest);
  const WeightChange change = WeightMapper(editor).run(outputs);
  if (compare) carry_moments(editor, optimizers, change, compare);
  editor.finish();
}

}  // namespace shardkeep
