// The structure of a state. A tree is a flat list of nodes, each after its parent.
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

inline constexpr int kNone = -1;

/// A node's key in its mapping, or its index in its list or tuple.
struct Key {
  enum class Kind : std::uint8_t { Text, Integer, Pickled };
  Kind kind = Kind::Text;
  std::string text;    // Python's str() of the key
  std::string pickle;  // in hexadecimal; only for Kind::Pickled

  static Key of(std::string text) { return {Kind::Text, std::move(text), ""}; }
  static Key of(std::int64_t number) { return {Kind::Integer, std::to_string(number), ""}; }

  /// Whether a list can have it.
  [[nodiscard]] bool is_index() const;
  /// Equal for equal keys, and for no others.
  [[nodiscard]] std::string identity() const {
    return static_cast<char>(kind) + (kind == Kind::Pickled ? pickle : text);
  }
  static auto fields(auto& self) { return std::tie(self.kind, self.text, self.pickle); }
};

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
/// Such a node's children are versions of it, each held by other ranks, lowest rank first.
constexpr bool has_versions(NodeKind kind) { return kind >= NodeKind::PerRank; }

std::string_view kind_name(NodeKind kind);
NodeKind kind_named(std::string_view name);

/// The note on an optimizer's list of groups. Those of pipeline stages are meant to differ.
inline constexpr std::string_view kGroupsNote = "parameter groups";
/// The note on a moment that is whole on each rank, however its parameter is sharded.
inline constexpr std::string_view kPlainNote = "plain";
/// Begins the note on an optimizer whose parameters have a module's names. The module's own dotted
/// name follows, which is empty if theirs start at the root of the state.
inline constexpr std::string_view kOptimizerNote = "optimizer of:";

struct Node {
  int parent = kNone;
  Key key;
  NodeKind kind = NodeKind::Mapping;
  /// A tensor's framework, or a container's class unless that is dict, list or tuple.
  std::string type;
  /// A leaf's data. A container without tensors may have one too: itself as a single value,
  /// which is where torch_xla's planner looks for it.
  int array = kNone;

  // Only in a manifest:
  int holders = kNone;                  // the group of ranks that saved this node
  std::optional<std::string> dcp_name;  // the name of `array` in DCP's index, if it is listed

  /// What the save knew of its part in an optimizer, if any. docs/format.md lists the notes.
  std::string note = {};

  // Only after a load has selected or renamed keys:
  bool is_left_out = false;
  int origin = kNone;  // its number in the tree as it was saved

  static auto fields(auto& self) {
    return std::tie(self.parent, self.key, self.kind, self.type, self.array, self.note);
  }
};

/// The nodes whose keys lead from the root to `node`.
std::vector<int> path_to(const std::vector<Node>& nodes, int node);

/// Those keys joined by dots, as DCP flattens them. The root is "state".
std::string dotted_name(const std::vector<Node>& nodes, int node);

/// Equal for one and the same place in a tree.
std::string child_identity(int parent, const Key& key);

std::vector<std::vector<int>> list_children(const std::vector<Node>& nodes);

/// Finds the children in a tree.
class TreeIndex {
 public:
  explicit TreeIndex(const std::vector<Node>& nodes);

  [[nodiscard]] const std::vector<int>& children(int node) const { return children_[node]; }

  /// kNone if there is no such child.
  [[nodiscard]] int child(int node, const Key& key) const;

 private:
  std::vector<std::vector<int>> children_;
  std::unordered_map<std::string, int> by_key_;
};

}  // namespace shardkeep
