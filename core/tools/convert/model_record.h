// What it takes to publish a model: its config, and the layout map from the tensors that it has in
// memory to those of its folder.
//
// The front end makes the record from the live model. A save stores it as the note of the model's
// node, so that `convert` needs neither the model nor its framework. docs/format.md has the JSON.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "manifest/mapped_tensor.h"

namespace shardkeep {

struct ModelRecord {
  /// A tensor of the model in memory.
  struct Input {
    std::string name;
    Dims shape = {};
    /// If the folder leaves the tensor out as it is tied to another: the position of that other.
    int tied_to = kNone;
    /// The dtypes in which the model still keeps this tensor in float32.
    std::vector<std::string> float32_under = {};
  };

  /// The dotted name of the model within the module whose node has the record. Usually empty.
  std::string within = {};
  /// Whether the folder is a peft adapter's, and not a whole model's.
  bool is_adapter = false;
  /// The texts of config.json and the like, by name.
  std::map<std::string, std::string> files = {};
  std::vector<Input> inputs = {};
  /// The folder's tensors. The arrays of their parts are positions in `inputs`.
  NamedTensors outputs = {};
  /// If not empty, there is no map, and this says why.
  std::string refusal = {};

  [[nodiscard]] std::string to_note() const;
  static bool is_note(std::string_view note);
  /// Requires is_note(). Throws ErrorCode::Damaged unless the record is well formed.
  static ModelRecord from_note(std::string_view note);

  /// Adds what only `other` has, as the record of another pipeline stage does.
  void merge(const ModelRecord& other);
};

}  // namespace shardkeep
