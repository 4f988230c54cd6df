// What a conversion writes: a part of the saved tree, under new names.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "load/match/version_choice.h"
#include "manifest/manifest.h"
#include "tools/convert/model_record.h"

namespace shardkeep {

/// Which keys to write, and how. The fields apply in their order.
struct ExportChoice {
  /// Saved names or globs to leave out.
  std::vector<std::string> excluded = {};
  /// The subtree to take, whose name is stripped.
  std::string prefix = {};
  std::vector<std::pair<std::string, std::string>> renames = {};
  /// The dtype for floating-point tensors. Null keeps theirs.
  const DType* dtype = nullptr;
  /// Whose version to take of replicas that differed.
  FromRank from_rank = {};
  /// Whether the tensors are to be those of a model's folder. Names then lose the words that
  /// wrappers such as torch.compile have added. If nothing else is chosen and the tree has just one
  /// recorded model, that is taken.
  bool is_for_folder = false;
  bool drops_optimizers = false;

  [[nodiscard]] bool changes_nothing() const {
    return excluded.empty() && prefix.empty() && renames.empty() && dtype == nullptr && !from_rank;
  }
};

/// An ExportChoice, applied to one manifest.
struct ExportPlan {
  /// The tree to write. It has only containers and leaves, whose arrays are the manifest's.
  std::vector<Node> nodes;
  /// For each array of the manifest, the dtype to write it in.
  std::vector<const DType*> dtypes;
  std::vector<std::string> warnings;

  // Only for a model's folder:

  /// The record of the model that was chosen, if it has one.
  std::shared_ptr<const ModelRecord> record = {};
  /// After apply_recorded_layout(): each tied name that is not stored, with the one that is.
  std::map<std::string, std::string> aliases = {};
  /// After that too: whether the tensors are just those that the record's config describes.
  bool is_as_recorded = false;

  /// Touches no storage. Throws if a name of the choice matches nothing, or if it leaves a version
  /// to be chosen.
  static ExportPlan of(const Manifest& manifest, const ExportChoice& choice);

  /// The distinct arrays of the nodes of one kind, in ascending order.
  [[nodiscard]] std::vector<int> arrays_of(NodeKind kind) const;
  /// The first dotted name of an array that the plan has, and the same in quotes.
  [[nodiscard]] std::string key_of(int array) const;
  [[nodiscard]] std::string name_of(int array) const;
};

/// The floating-point dtype with a name such as bfloat16, bf16 or torch.half. Throws if there is
/// none.
const DType& float_dtype_named(std::string name);

}  // namespace shardkeep
