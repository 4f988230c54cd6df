// Puts together the manifest of a checkpoint that another program wrote.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/budget.h"
#include "manifest/manifest.h"
#include "manifest/tree_builder.h"

namespace shardkeep {

/// The part of a file that describes its contents. Its bytes are those of the format's reader.
struct Header {
  std::string file;
  std::int64_t file_size = 0;
  std::string bytes;

  static auto fields(auto& self) { return std::tie(self.file, self.file_size, self.bytes); }
};

class ManifestBuilder {
 public:
  using Placements = std::map<Box, Placement>;

  explicit ManifestBuilder(Format format) { out_.format = format; }

  /// Returns the number of a file, which has to reach to `end`.
  int use_file(const std::string& name, std::int64_t end);

  /// These return the number of an array. The pieces need not cover the shape.
  int add_tensor(const std::string& name, const DType& dtype, const Dims& shape, Placements pieces);
  int add_unreadable(const std::string& name, const std::string& unknown_dtype, const Dims& shape);
  int add_value(Placement placement);

  /// A node for an array.
  [[nodiscard]] Node leaf(int array) const;

  TreeBuilder& tree() { return tree_; }

  Manifest finish();

 private:
  int add_array(const DType& dtype, bool is_value, const Dims& shape, Placements pieces);

  Manifest out_;
  TreeBuilder tree_;
  Budget bytes_{limits::kTensorBytes, "bytes in a checkpoint"};
  std::map<std::string, int> files_;
  std::map<Layout, int> layouts_;
};

}  // namespace shardkeep
