// Puts together the manifest of a checkpoint that another program wrote.
#pragma once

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

  /// Returns the number of a file for an Extent, and notes that it must have `end` bytes or more.
  int use_file(const std::string& name, std::int64_t end);

  /// Adds a tensor, and returns its array's number. The pieces need not cover the shape, but one
  /// that lies outside it is ErrorCode::Damaged. `name` is for that error.
  int add_tensor(const std::string& name, const DType& dtype, const Dims& shape, Placements pieces);
  /// The same for a tensor of an unknown dtype, which can be listed but not read.
  int add_unreadable(const std::string& name, const std::string& unknown_dtype, const Dims& shape);
  /// The same for a pickled value.
  int add_value(Placement placement);

  /// A node for an array, still without a parent and a key.
  [[nodiscard]] Node leaf(int array) const;

  TreeBuilder& tree() { return tree_; }

  /// The tree must have a root by now. The builder cannot be used afterwards.
  Manifest finish();

 private:
  int add_array(Array array, const Dims& shape, Placements pieces);

  Manifest out_;
  TreeBuilder tree_;
  Budget bytes_{limits::kTensorBytes, "bytes in a checkpoint"};
  std::map<std::string, int> files_;
  std::map<Layout, int> layouts_;
};

}  // namespace shardkeep
