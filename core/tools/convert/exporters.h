// The writers of each format, which convert() chooses among.
#pragma once

#include "tools/convert/convert.h"
#include "tools/opened.h"
#include "tools/convert/output.h"

namespace shardkeep {

struct Export {
  const ToolContext* context;
  Opened* source;
  const ExportPlan* plan;
  const ConvertOptions* options;
  /// Each writer adds its files and warnings.
  Conversion* result;

  [[nodiscard]] const Dims& shape_of(int array) const {
    return source->manifest().layout_of(array).shape;
  }
  [[nodiscard]] std::int64_t bytes_of(int array) const {
    return Box::whole(shape_of(array)).elements() * plan->dtypes[array]->size;
  }
  [[nodiscard]] Output output(Store& store, std::vector<std::string> obsolete,
                              FileMode mode) const {
    return {store, std::move(obsolete), mode, context->memory / 4, context->session->clock()};
  }
};

void export_safetensors_file(const Export& job, Output& output, const std::string& name);
void export_safetensors_folder(const Export& job, Store& directory);
void export_torch_file(const Export& job, Output& output, const std::string& name);
/// A new save of the plan, by one rank.
void export_own(const Export& job, Store& directory);
/// A checkpoint of shardkeep's with all its ranks' state, file for file.
void gather_own(const Export& job, Store& directory);

}  // namespace shardkeep
