// Puts together the manifest of a checkpoint that another program wrote.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/budget.h"
#include "formats/format_table.h"
#include "manifest/manifest.h"
#include "manifest/tree_builder.h"

namespace shardkeep {

/// Collects the files, arrays and tree of a foreign checkpoint. A reader adds each array, and puts
/// its leaf() into the tree(). Any method throws ErrorCode::Unsupported past a limit.
class ManifestBuilder {
 public:
  /// The pieces of one tensor, and where each lies.
  using Placements = std::map<Box, Placement>;

  explicit ManifestBuilder(Format format) { out_.format = format; }
  /// Goes on with a manifest that another builder has finished, under a new format.
  ManifestBuilder(Format format, Manifest begun);

  /// Records how many ranks saved, for a format that tells. Call it before use_holders().
  void set_world_size(int ranks);
  /// Returns the number of a holder set, for a node that not all ranks saved.
  int use_holders(const Ranks& ranks);
  /// Records that the checkpoint is one rank's file, and that so many others have shards too.
  void note_other_ranks(int ranks) { out_.other_ranks = std::max(out_.other_ranks, ranks); }

  /// Returns the number of a file for an Extent, and notes that it must have `end` bytes or more.
  int use_file(const std::string& name, std::int64_t end);

  /// Adds a tensor, and returns its array's number. The pieces need not cover the shape, but one
  /// that lies outside it is ErrorCode::Damaged. `name` is for that error.
  int add_tensor(const std::string& name, const DType& dtype, const Dims& shape, Placements pieces);
  /// The same for a tensor of an unknown dtype, which can be listed but not read.
  int add_unreadable(const std::string& name, const std::string& unknown_dtype, const Dims& shape);
  /// The same for a pickled value.
  int add_value(Placement placement);
  /// The same for a value that the reader has pickled itself, from what it found in `file`.
  int add_value(std::string pickle, int file) {
    return add_value({.extent = {.file = file}, .pickle = std::move(pickle)});
  }
  /// The same for an entry that can be listed but not read. `why` ends a sentence about its key. It
  /// is listed as a tensor if there is a `dtype`, and otherwise as a value.
  int add_refused(ErrorCode code, std::string why, const DType* dtype = nullptr,
                  const Dims& shape = {1});

  /// A node for an array, still without a parent and a key.
  [[nodiscard]] Node leaf(int array) const;

  /// Adds a node as the child `key` of `parent`, and returns its number. Throws
  /// ErrorCode::Conflict if the parent has that key already.
  int add_node(int parent, const Key& key, Node node);

  TreeBuilder& tree() { return tree_; }

  /// The tree must have a root by now. The builder cannot be used afterwards.
  Manifest finish();

 private:
  int add_array(Array array, const Dims& shape, Placements pieces);

  Manifest out_;
  TreeBuilder tree_;
  Budget bytes_{limits::kTensorBytes, "bytes in a checkpoint"};
  Budget pieces_{limits::kForeignPieces, "pieces in a checkpoint of another program"};
  int world_size_ = 0;  // unknown, and so unlike that of any load
  std::map<Ranks, int> holder_sets_{{{0}, 0}};
  std::map<std::string, int> files_;
  std::map<Layout, int> layouts_;
};

}  // namespace shardkeep
