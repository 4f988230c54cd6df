// The writers of each format, which convert() chooses among.
#pragma once

#include "tools/convert/convert.h"
#include "tools/convert/output.h"
#include "tools/opened.h"

namespace shardkeep {

/// One conversion that is under way: all that its writers and checks need.
struct Export {
  const ToolContext* context;
  /// The checkpoints that are read. There are several in an average, and none in an export of a
  /// live model.
  std::vector<OpenedCheckpoint*> sources = {};
  /// The manifest whose arrays the plan refers to.
  const Manifest* manifest;
  const ExportPlan* plan;
  const ConvertOptions* options;
  /// Each writer adds its files and warnings.
  Conversion* result;

  /// The source that supplies the plan's arrays.
  [[nodiscard]] OpenedCheckpoint& source() const { return *sources.back(); }
  /// Whether the folder is a peft adapter's.
  [[nodiscard]] bool is_adapter() const {
    return options->target == Target::HuggingFace && plan->record && plan->record->is_adapter;
  }
  /// The name of a folder's one safetensors file, with which its index's name also begins.
  [[nodiscard]] std::string weights_name() const {
    return concat(is_adapter() ? "adapter_" : "", "model.safetensors");
  }
  [[nodiscard]] std::string index_name() const { return weights_name() + ".index.json"; }
  [[nodiscard]] const ConvertOptionNames& option_names() const { return options->names; }
  [[nodiscard]] const Dims& shape_of(int array) const { return manifest->layout_of(array).shape; }
  /// The size of an array in the dtype that it is written in.
  [[nodiscard]] std::int64_t bytes_of(int array) const {
    return Box::whole(shape_of(array)).elements() * plan->dtypes[array]->size;
  }
  /// An Output within the conversion's memory budget.
  [[nodiscard]] Output output(Store& store, std::vector<std::string> obsolete,
                              FileMode mode) const {
    return {store, std::move(obsolete), mode, context->memory / 4, context->session->clock()};
  }
};

// The steps of convert(), which average() shares.

/// Throws for options that do not go with the target.
void require_fitting_options(const ConvertOptions& options);
/// Applies the options to an open source, whose manifest may gain mapped arrays.
ExportPlan plan_conversion(const ToolContext& context, OpenedCheckpoint& source,
                           const ConvertOptions& options);
/// Throws if the plan has a tensor subclass, whose elements only its own code can read.
void require_plain_tensors(OpenedCheckpoint& source, const ExportPlan& plan,
                           const ConvertOptionNames& names);
/// Checks the destination, and writes the plan to it. `is_copy` asks for copy_native().
void write_conversion(const Export& job, const Destination& destination, bool is_copy);
/// Adds a warning about these arrays, if there are any, which a cast has left with Inf or NaN.
void warn_of_overflow(const Export& job, const std::set<int>& arrays);

// The writers.

/// Writes the file `name` to `output`, which the caller then publishes.
void export_safetensors_file(const Export& job, Output& output, const std::string& name);
void export_torch_file(const Export& job, Output& output, const std::string& name);
/// Checks the destination, and writes and publishes the whole folder.
void export_safetensors_folder(const Export& job, Store& directory);
/// Saves the plan's tree as a new native checkpoint of one rank.
void export_native(const Export& job, Store& directory);
/// Copies a native checkpoint file for file, with the state of all its ranks, and commits it under
/// a new id.
void copy_native(const Export& job, Store& directory);

}  // namespace shardkeep
