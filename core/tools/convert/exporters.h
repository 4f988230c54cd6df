// The writers of each format, which convert() chooses among.
#pragma once

#include "tools/convert/convert.h"
#include "tools/convert/output.h"
#include "tools/opened.h"

namespace shardkeep {

/// One conversion that is under way: all that its writers and checks need.
struct Export {
  const ToolContext* context;
  OpenedCheckpoint* source;
  const ExportPlan* plan;
  const ConvertOptions* options;
  /// Each writer adds its files and warnings.
  Conversion* result;

  [[nodiscard]] const ConvertOptionNames& option_names() const { return options->names; }
  [[nodiscard]] const Dims& shape_of(int array) const {
    return source->manifest().layout_of(array).shape;
  }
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
