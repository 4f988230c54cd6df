// Changes a manifest's tree and arrays in memory, as a layout map asks. Pure.
#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// Collects changes to a manifest. Nodes keep their numbers until finish().
class TreeEditor {
 public:
  /// `manifest` must outlive the editor.
  explicit TreeEditor(Manifest& manifest);

  [[nodiscard]] const Manifest& manifest() const { return *manifest_; }
  [[nodiscard]] Node& node(int number) { return manifest_->nodes[number]; }
  /// The tree as it was before any change.
  [[nodiscard]] const TreeIndex& tree() const { return tree_; }

  /// Adds a copy of `node` under a parent and a key, and returns its number. Throws
  /// ErrorCode::Usage if the key is taken.
  int add(int parent, Key key, Node node);
  /// The same, under the deepest mapping that the dotted name leads through.
  int add_named(const std::string& name, Node node);
  /// Removes a node and all below it, and frees its key.
  void drop(int number);

  /// Notes that a node goes on using this stored array.
  void claim(int array) { claimed_.insert(array); }
  /// An array that no other node has, with the elements of `tensor`. That is the stored array
  /// itself, if the tensor is all of one that is not yet claimed.
  int array_for(const MappedTensor& tensor);
  /// A new array that stands for one of this shape and dtype, but cannot be read. `why` completes
  /// the sentence "KEY ...".
  int refused_array(const Dims& shape, const DType& dtype, std::string why);

  /// Takes the dropped nodes out of the tree, and the containers that they have left empty.
  void finish();

 private:
  Manifest* manifest_;
  TreeIndex tree_;
  std::unordered_map<std::string, int> mappings_;  // by dotted name
  std::unordered_map<std::string, int> children_;  // by child_identity()
  std::set<int> dropped_;
  std::set<int> claimed_;
};

}  // namespace shardkeep
