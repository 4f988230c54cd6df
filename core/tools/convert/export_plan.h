// What a conversion writes: a part of the saved tree, under new names.
#pragma once

#include <string>
#include <vector>

#include "manifest/manifest.h"
#include "load/match/version_choice.h"

namespace shardkeep {

struct ExportChoice {
  /// Saved names or globs to leave out. Then `prefix` is taken and stripped, and then the renames
  /// apply.
  std::vector<std::string> excluded = {};
  std::string prefix = {};
  std::vector<std::pair<std::string, std::string>> renames = {};
  /// For floating-point tensors. Null keeps theirs.
  const DType* dtype = nullptr;
  FromRank from_rank = {};
  /// Whether names lose the words that wrappers have added, after all that.
  bool drops_wrappers = false;

  [[nodiscard]] bool changes_nothing() const {
    return excluded.empty() && prefix.empty() && renames.empty() && dtype == nullptr && !from_rank;
  }
};

struct ExportPlan {
  /// It has only containers and leaves, whose arrays are the manifest's.
  std::vector<Node> nodes;
  /// For each array of the manifest.
  std::vector<const DType*> dtypes;
  std::vector<std::string> warnings;

  static ExportPlan of(const Manifest& manifest, const ExportChoice& choice);

  /// The distinct arrays of the nodes of one kind, in ascending order.
  [[nodiscard]] std::vector<int> arrays_of(NodeKind kind) const;
  /// The first that it has, in quotes.
  [[nodiscard]] std::string name_of(int array) const;
};

/// From a name such as bfloat16, bf16 or torch.half.
const DType& float_dtype_named(std::string name);

}  // namespace shardkeep
