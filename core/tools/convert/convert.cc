#include "tools/convert/convert.h"

#include <algorithm>

#include "directory/store_scope.h"
#include "store/file_mode.h"
#include "tools/convert/destination.h"
#include "tools/convert/recorded_layout.h"
#include "tools/paths.h"

namespace shardkeep {
namespace {

/// Writes a torch.save file or a single safetensors file.
void export_file(const Export& job, const Destination& destination) {
  if (is_listable(*destination.directory)) {
    fail({.code = ErrorCode::Usage, .path = destination.directory->path_of("")},
         destination.directory->path_of(""),
         " is a directory, but this format is one file; add the file's name to the path");
  }
  Store& parent = *destination.parent;
  const std::vector<std::string> existing = check_file_destination(job, parent, destination.name);
  Output output = job.output(parent, existing, mode_for_tensors(job, parent, /*replaced=*/""));
  (job.options->target == Target::Torch ? export_torch_file : export_safetensors_file)(
      job, output, destination.name);
  output.publish();
  job.result->files.push_back(destination.name);
}

void export_native_directory(const Export& job, Store& directory, bool is_copy) {
  const std::string replaced = check_checkpoint_destination(job, directory);
  const auto store =
      std::make_shared<ModeSettingStore>(directory, mode_for_tensors(job, directory, replaced));
  job.context->session->keep_alive(store);  // a failed save deletes its files through it
  (is_copy ? copy_native : export_native)(job, *store);
}

}  // namespace

void require_fitting_options(const ConvertOptions& options) {
  const Target target = options.target;
  if (options.max_shard_bytes && (target == Target::Torch || target == Target::Shardkeep))
    fail(ErrorCode::Usage, "a largest shard size applies only to hf and safetensors; leave it out");
  if (options.companions != nullptr && target != Target::HuggingFace)
    fail(ErrorCode::Usage, "a config is copied only for hf; leave it out");
}

ExportPlan plan_conversion(const ToolContext& context, OpenedCheckpoint& source,
                           const ConvertOptions& options) {
  Checkpoint& checkpoint = source.checkpoint();
  if (options.dequantizes || options.layout_map)
    checkpoint.map(*context.session, options.layout_map, options.dequantizes, context.memory / 2);
  ExportChoice choice = options.choice;
  choice.is_for_folder = choice.is_for_folder || options.target == Target::HuggingFace;
  ExportPlan plan = ExportPlan::of(source.manifest(), choice);
  if (plan.record) apply_recorded_layout(plan, checkpoint.manifest_to_map(), choice.dtype);
  return plan;
}

void require_plain_tensors(OpenedCheckpoint& source, const ExportPlan& plan,
                           const ConvertOptionNames& names) {
  const std::vector<int> arrays = plan.arrays_of(NodeKind::Tensor);
  const std::vector<bool> is_opaque = source.find_opaque(arrays);
  if (const auto first = std::ranges::find(is_opaque, true); first != is_opaque.end()) {
    const std::string key = plan.key_of(arrays[first - is_opaque.begin()]);
    fail({.code = ErrorCode::Unsupported, .key = key}, in_quotes(key),
         " is a tensor subclass, such as a quantized one or one rank's part of a DTensor, ",
         "which only its own code can read; leave it out with ", names.prefix, " or ",
         names.exclude);
  }
}

void warn_of_overflow(const Export& job, const std::set<int>& arrays) {
  std::vector<std::string> names;
  names.reserve(arrays.size());
  for (const int array : arrays) names.push_back(job.plan->name_of(array));
  if (names.empty()) return;
  job.result->warnings.push_back(
      concat("there is Inf or NaN in ", short_list(names),
             " after the cast; if the source has none, choose a wider dtype"));
}

void write_conversion(const Export& job, const Destination& destination, bool is_copy) {
  const Target target = job.options->target;
  job.result->tensors =
      static_cast<int>(std::ranges::count(job.plan->nodes, NodeKind::Tensor, &Node::kind));
  const StoreScope scope(*job.context->session, *destination.directory);
  if (target == Target::Shardkeep) {
    export_native_directory(job, *destination.directory, is_copy);
  } else if (target == Target::HuggingFace || job.options->max_shard_bytes) {
    export_safetensors_folder(job, *destination.directory);
  } else {
    export_file(job, destination);
  }
  warn_of_overflow(job, job.source().overflowed_arrays());
}

Conversion convert(const ToolContext& context, const Stores& host_dirs,
                   const Destination& destination, const ConvertOptions& options) {
  require_fitting_options(options);
  OpenedCheckpoint source(context, host_dirs);
  // A native checkpoint that stays as it is gets copied file for file, with every rank's state.
  const bool is_copy =
      options.target == Target::Shardkeep && source.manifest().format == Format::Native &&
      options.choice.changes_nothing() && !options.dequantizes && !options.layout_map;
  // A copy has a plan only to count its tensors.
  const ExportPlan plan = is_copy ? ExportPlan::of(source.manifest(), {.from_rank = kLowestRank})
                                  : plan_conversion(context, source, options);
  Conversion result;
  if (!is_copy) {
    result.warnings = plan.warnings;
    require_plain_tensors(source, plan, options.names);
  }
  write_conversion({.context = &context,
                    .sources = {&source},
                    .manifest = &source.manifest(),
                    .plan = &plan,
                    .options = &options,
                    .result = &result},
                   destination, is_copy);
  return result;
}

}  // namespace shardkeep
