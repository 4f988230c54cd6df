// The master weights and the optimizer's state of the parameters that DeepSpeed trains. ZeRO's own
// files and a universal checkpoint hold them in different ways.
//
// DeepSpeed's optimizer never sees the parameters. It sees one flat tensor for each "partition
// group": a group of the user's in stages 1 and 2, and a part of one in stage 3.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/deepspeed/file_set.h"

namespace shardkeep {

/// A parameter that the optimizer updates.
struct TrainedParameter {
  /// As named_parameters() gives it.
  std::string name;
  Dims shape;
  /// The number of the parameter's partition group, and the parameter's position in that group.
  std::size_t partition = 0;
  std::size_t position = 0;
};

/// The parameters of each partition group, in the order in which they are flattened.
using Partitions = std::vector<std::vector<TrainedParameter>>;

/// Adds the trained parameters' tensors to a manifest.
class TrainedState {
 public:
  virtual ~TrainedState() = default;

  /// Adds a parameter's master weight, and returns its array.
  virtual int add_weight(const TrainedParameter& parameter) = 0;
  /// Whether the optimizer has any state for a parameter. It has none before its first step.
  [[nodiscard]] virtual bool has_state(const TrainedParameter& parameter) const = 0;
  /// Adds a parameter's moments, and its count of steps, as children of `node`.
  virtual void add_state(const TrainedParameter& parameter, int node) = 0;

  /// The file that has the optimizer's "param_groups".
  [[nodiscard]] virtual const TorchFile& groups_file() const = 0;
  /// The optimizer's "param_groups", whose "params" are numbers of partition groups. Null if they
  /// were not saved.
  [[nodiscard]] virtual const PickleObject* groups() const = 0;
  /// How many steps the optimizer has taken, if that is to be checked against the model file.
  [[nodiscard]] virtual std::optional<double> steps() const { return std::nullopt; }
};

// The arguments of both must outlive the result.

/// Reads the optimizer files of ZeRO. Throws unless they are complete, and fit the parameters.
std::unique_ptr<TrainedState> read_zero_files(ManifestBuilder& builder, const FileSet& files,
                                              const Partitions& partitions, bool is_stage_3);

/// Reads the files below zero/ of a universal checkpoint.
std::unique_ptr<TrainedState> read_universal_files(ManifestBuilder& builder, const FileSet& files,
                                                   const Partitions& partitions);

/// The item with an integer key in a pickled dict, or at that position in a list. May be null.
const PickleObject* numbered_item(const PickleObject* container, std::size_t number);

}  // namespace shardkeep
