#include "load/map/tree_editor.h"

#include "base/error.h"

namespace shardkeep {

TreeEditor::TreeEditor(Manifest& manifest) : manifest_(&manifest), tree_(manifest.nodes) {
  const std::vector<Node>& nodes = manifest.nodes;
  for (int i = 1; i < std::ssize(nodes); ++i) {
    if (nodes[i].array != kNone && manifest.arrays[nodes[i].array].former_key.empty())
      manifest.arrays[nodes[i].array].former_key = dotted_name(nodes, i);
    if (!is_container(nodes[nodes[i].parent].kind)) continue;
    children_.emplace(child_identity(nodes[i].parent, nodes[i].key), i);
    if (nodes[i].kind == NodeKind::Mapping && !nodes[i].is_left_out)
      mappings_.emplace(dotted_name(nodes, i), i);
  }
}

int TreeEditor::add(int parent, Key key, Node node) {
  std::vector<Node>& nodes = manifest_->nodes;
  const auto number = static_cast<int>(nodes.size());
  const bool is_free = children_.emplace(child_identity(parent, key), number).second;
  node.parent = parent;
  node.key = std::move(key);
  node.dcp_name.reset();
  nodes.push_back(std::move(node));
  if (!is_free || nodes[parent].kind != NodeKind::Mapping) {
    const std::string name = dotted_name(nodes, number);
    fail({.code = ErrorCode::Usage, .key = name}, "the layout map cannot make ", in_quotes(name),
         ", as another entry of the checkpoint is in its place; choose another name");
  }
  return number;
}

int TreeEditor::add_named(const std::string& name, Node node) {
  for (std::size_t dot = name.rfind('.'); dot != std::string::npos && dot > 0;
       dot = name.rfind('.', dot - 1)) {
    if (const auto found = mappings_.find(name.substr(0, dot)); found != mappings_.end())
      return add(found->second, Key::of(name.substr(dot + 1)), std::move(node));
  }
  return add(0, Key::of(name), std::move(node));
}

void TreeEditor::drop(int number) {
  if (!dropped_.insert(number).second) return;
  children_.erase(child_identity(node(number).parent, node(number).key));
}

int TreeEditor::array_for(const MappedTensor& tensor) {
  const int whole = tensor.whole_array();
  if (whole != kNone && manifest_->arrays[whole].dtype == tensor.dtype &&
      manifest_->layout_of(whole).shape == tensor.shape && claimed_.insert(whole).second) {
    return whole;
  }
  return manifest_->add_mapped(tensor);
}

int TreeEditor::refused_array(const Dims& shape, const DType& dtype, std::string why) {
  return manifest_->add_unstored(shape, {.dtype = &dtype, .refusal = std::move(why)});
}

void TreeEditor::finish() {
  std::vector<Node>& nodes = manifest_->nodes;
  // Children follow their parents, so going backwards decides them first.
  std::vector<bool> has_lost(nodes.size());
  std::vector<bool> has_kept(nodes.size());
  for (int i = static_cast<int>(nodes.size()); i-- > 1;) {
    if (has_lost[i] && !has_kept[i]) dropped_.insert(i);
    (dropped_.contains(i) ? has_lost : has_kept)[nodes[i].parent] = true;
  }
  std::vector<Node> kept;
  std::vector<int> numbers(nodes.size(), kNone);
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (i > 0 && (dropped_.contains(i) || numbers[nodes[i].parent] == kNone)) continue;
    numbers[i] = static_cast<int>(kept.size());
    kept.push_back(nodes[i]);
    if (i > 0) kept.back().parent = numbers[nodes[i].parent];
  }
  nodes = std::move(kept);
}

}  // namespace shardkeep
