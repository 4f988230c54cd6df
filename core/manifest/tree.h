// The structure of a state, as a tree. A tree is a flat list of nodes, in which the first is the
// root, each other follows its parent, and a node's position is its number.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

namespace shardkeep {

/// Stands for no node, array, rank or other index.
inline constexpr int kNone = -1;

/// A node's key in its mapping, or its index in its list or tuple.
struct Key {
  enum class Kind : std::uint8_t { Text, Integer, Pickled };
  Kind kind = Kind::Text;
  std::string text = {};    // Python's str() of the key
  std::string pickle = {};  // in hexadecimal; only for Kind::Pickled

  static Key of(std::string text) { return {.kind = Kind::Text, .text = std::move(text)}; }
  static Key of(std::int64_t number) {
    return {.kind = Kind::Integer, .text = std::to_string(number)};
  }

  /// Whether the key can be an index in a list.
  [[nodiscard]] bool is_index() const;
  /// A text that is equal for equal keys, and for no others.
  [[nodiscard]] std::string identity() const {
    return static_cast<char>(kind) + (kind == Kind::Pickled ? pickle : text);
  }
  static auto fields(auto& self) { return std::tie(self.kind, self.text, self.pickle); }
};

/// What a node is: a container, a leaf, or state that differs between ranks.
enum class NodeKind : std::uint8_t {
  Mapping,
  List,
  Tuple,
  Tensor,
  Value,
  PerRank,  // declared to differ between ranks
  Differs,  // found to differ between ranks
};

constexpr bool is_container(NodeKind kind) { return kind <= NodeKind::Tuple; }
constexpr bool is_leaf(NodeKind kind) {
  return kind == NodeKind::Tensor || kind == NodeKind::Value;
}
/// Whether such a node's children are versions of it. Each version is held by other ranks, and the
/// lowest rank's comes first.
constexpr bool has_versions(NodeKind kind) { return kind >= NodeKind::PerRank; }

/// The kind as the manifest spells it.
std::string_view kind_name(NodeKind kind);
/// The reverse. Throws ErrorCode::Unsupported for an unknown name.
NodeKind kind_named(std::string_view name);

/// The note on an optimizer's list of groups. The lists of pipeline stages are meant to differ.
inline constexpr std::string_view kGroupsNote = "parameter groups";
/// The note on a moment that is whole on each rank, however its parameter is sharded.
inline constexpr std::string_view kPlainNote = "plain";
/// The start of the note on an optimizer whose parameters are named as in a module. The module's
/// dotted name follows, which is empty if the parameters' names start at the root of the state.
inline constexpr std::string_view kOptimizerNote = "optimizer of:";
/// The note on a None that may stand for an empty container, as Orbax saves both alike.
inline constexpr std::string_view kNoneOrEmptyNote = "none or empty";

/// One container, leaf or version in a tree.
struct Node {
  int parent = kNone;
  /// Unused unless the parent is a container.
  Key key = {};
  NodeKind kind = NodeKind::Mapping;
  /// A tensor's framework, or a container's class unless that is dict, list or tuple.
  std::string type = {};
  /// A leaf's data, as an index into the arrays. For a container, see has_xla_copy().
  int array = kNone;

  // Only in a manifest:

  /// The ranks that saved this node, as an index into Manifest::holder_sets.
  int holders = kNone;
  /// The name of `array` in DCP's index, if it is listed there.
  std::optional<std::string> dcp_name = {};

  /// What the save knew of the node's part in an optimizer, if any. docs/format.md lists the notes.
  std::string note = {};

  // Only after a load has selected or renamed keys:

  bool is_left_out = false;
  /// The node's number in the tree as it was saved.
  int origin = kNone;

  /// Whether this is a container that is stored twice. torch_xla's planner does not flatten a
  /// container without tensors, and looks for it in DCP's index as one value. So a torch_xla job
  /// saves such a container leaf by leaf, as any job does, and once more as the value in `array`.
  /// The copy is listed in DCP's index, after all leaves, and other readers ignore it.
  [[nodiscard]] bool has_xla_copy() const { return is_container(kind) && array != kNone; }

  static auto fields(auto& self) {
    return std::tie(self.parent, self.key, self.kind, self.type, self.array, self.note);
  }
};

/// The nodes whose keys lead from the root to `node`. The root and versions have no key, and are
/// left out.
std::vector<int> path_to(const std::vector<Node>& nodes, int node);

/// The keys of path_to() joined by dots, as DCP flattens them. The root is "state".
std::string dotted_name(const std::vector<Node>& nodes, int node);

/// Makes dotted_name() of one node after another. It is faster where siblings follow each other, as
/// they do in the order of a tree's nodes.
class DottedNames {
 public:
  explicit DottedNames(const std::vector<Node>& nodes) : nodes_(&nodes) {}

  /// The result is valid until the next call.
  const std::string& of(int node);

 private:
  const std::vector<Node>* nodes_;
  int parent_ = kNone;
  /// The last name, of which the first `prefix_` bytes are common to the children of `parent_`.
  std::string name_;
  std::size_t prefix_ = 0;
};

/// A hash key for the child of `parent` that has `key`.
std::string child_identity(int parent, const Key& key);

/// For each node, its children in order.
std::vector<std::vector<int>> list_children(const std::vector<Node>& nodes);

/// Finds the children of a tree's nodes, in order or by key.
class TreeIndex {
 public:
  explicit TreeIndex(const std::vector<Node>& nodes);

  [[nodiscard]] const std::vector<int>& children(int node) const { return children_[node]; }

  /// The child of a container that has this key, or kNone.
  [[nodiscard]] int child(int node, const Key& key) const;

 private:
  std::vector<std::vector<int>> children_;
  std::unordered_map<std::string, int> by_key_;
};

}  // namespace shardkeep
