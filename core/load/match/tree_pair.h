// The two trees of a match, and the rules by which the keys of one find those of the other. Pure.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "manifest/manifest.h"
#include "state/state.h"

namespace shardkeep {

/// The saved tree and the target, side by side. Both must outlive this object.
///
/// Here and in its users, an int called `saved` is a node of the manifest, and one called `target`
/// is a node of the state.
class TreePair {
 public:
  TreePair(const Manifest& manifest, const State& state)
      : manifest_(&manifest),
        state_(&state),
        saved_tree_(manifest.nodes),
        target_tree_(state.nodes) {}

  [[nodiscard]] const Manifest& manifest() const { return *manifest_; }
  [[nodiscard]] const TreeIndex& saved_tree() const { return saved_tree_; }
  [[nodiscard]] const Node& saved(int node) const { return manifest_->nodes[node]; }
  [[nodiscard]] std::string saved_name(int node) const {
    return dotted_name(manifest_->nodes, node);
  }

  [[nodiscard]] const State& state() const { return *state_; }
  [[nodiscard]] const TreeIndex& target_tree() const { return target_tree_; }
  [[nodiscard]] const Node& target(int node) const { return state_->nodes[node]; }
  [[nodiscard]] Fit fit(int node) const { return state_->fits[node]; }
  /// Requires a tensor of the target.
  [[nodiscard]] const LocalArray& array_of(int node) const {
    return state_->arrays[target(node).array];
  }

  /// For each child of a container of the target, the child of the saved container that it stands
  /// for, or kNone. Equal keys are paired first. If any child is left over, keys are also paired
  /// that print alike (DCP stores all as text), or that differ only by wrappers.
  [[nodiscard]] std::vector<int> pair_children(int container, int saved_container) const;

  /// The saved node that has this dotted name, however it is nested. Failing that, the one that has
  /// it but for wrappers, unless it is `claimed`. kNone if there is none, or more than one.
  int find_by_name(const std::string& name, const std::vector<bool>& claimed);

  /// The key under which a container of the target takes a saved child that it lacks. Stock DCP
  /// stores every key as text, so among keys that are numbers, a number becomes one again.
  [[nodiscard]] Key key_in_target(int container, int saved_child) const;

 private:
  void index_names();

  const Manifest* manifest_;
  const State* state_;
  TreeIndex saved_tree_;
  TreeIndex target_tree_;
  // Saved nodes by their dotted names, with and without wrappers. Built at the first use.
  std::unordered_map<std::string, int> by_name_;
  std::unordered_map<std::string, int> by_bare_name_;
};

/// Whether `node` is a tensor, or has one at any depth.
bool holds_tensor(const std::vector<Node>& nodes, const TreeIndex& tree, int node);

}  // namespace shardkeep
