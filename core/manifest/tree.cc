// Names and look-ups in a tree.
#include "manifest/tree.h"

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

constexpr std::array<std::string_view, 7> kKindNames{"mapping", "list",     "tuple",  "tensor",
                                                     "value",   "per_rank", "differs"};

}  // namespace

bool Key::is_index() const {
  return kind == Kind::Integer && text.front() != '-' && std::stoll(text) < limits::kListIndex;
}

std::string child_identity(int parent, const Key& key) {
  std::string identity;
  append_as<int>(identity, parent);
  return identity + key.identity();
}

std::string_view kind_name(NodeKind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

NodeKind kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end())
    fail(ErrorCode::Unsupported, "there is no kind of node called ", name);
  return static_cast<NodeKind>(found - kKindNames.begin());
}

std::vector<int> path_to(const std::vector<Node>& nodes, int node) {
  std::vector<int> path;
  for (; nodes[node].parent != kNone; node = nodes[node].parent) {
    if (!has_versions(nodes[nodes[node].parent].kind)) path.push_back(node);
  }
  std::ranges::reverse(path);
  return path;
}

std::string dotted_name(const std::vector<Node>& nodes, int node) {
  std::string name;
  for (const int step : path_to(nodes, node)) (name += nodes[step].key.text) += '.';
  if (name.empty()) return "state";
  name.pop_back();
  return name;
}

const std::string& DottedNames::of(int node) {
  const Node& child = (*nodes_)[node];
  if (child.parent != kNone && child.parent == parent_) {
    name_.resize(prefix_);
    return name_ += child.key.text;
  }
  name_ = dotted_name(*nodes_, node);
  const bool has_key = child.parent != kNone && !has_versions((*nodes_)[child.parent].kind);
  parent_ = has_key ? child.parent : kNone;
  prefix_ = name_.size() - (has_key ? child.key.text.size() : 0);
  return name_;
}

std::vector<std::vector<int>> list_children(const std::vector<Node>& nodes) {
  std::vector<std::vector<int>> children(nodes.size());
  for (int node = 1; node < std::ssize(nodes); ++node) children[nodes[node].parent].push_back(node);
  return children;
}

TreeIndex::TreeIndex(const std::vector<Node>& nodes) : children_(list_children(nodes)) {
  by_key_.reserve(nodes.size());
  for (int node = 1; node < std::ssize(nodes); ++node) {
    const int parent = nodes[node].parent;
    if (is_container(nodes[parent].kind)) {
      by_key_.emplace(child_identity(parent, nodes[node].key), node);
    }
  }
}

int TreeIndex::child(int node, const Key& key) const {
  const auto found = by_key_.find(child_identity(node, key));
  return found == by_key_.end() ? kNone : found->second;
}

}  // namespace shardkeep
