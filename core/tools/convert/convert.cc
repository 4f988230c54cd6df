#include "tools/convert/convert.h"

#include <algorithm>

#include "directory/store_scope.h"
#include "store/forwarding_store.h"
#include "tools/convert/destination.h"
#include "tools/paths.h"

namespace shardkeep {
namespace {

/// A Store that sets the permissions of every file that is written through it.
class ModeSettingStore final : public ForwardingStore {
 public:
  ModeSettingStore(Store& store, FileMode mode) : ForwardingStore(store), mode_(mode) {}

  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override {
    auto file = ForwardingStore::create(name, plan);
    mode_.apply(*this, name);
    return file;
  }
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override {
    ForwardingStore::replace(name, scratch, contents);
    mode_.apply(*this, name);
  }

 private:
  FileMode mode_;
};

void warn_of_overflow(const Export& job) {
  std::vector<std::string> names;
  for (const int array : job.source->overflowed_arrays()) names.push_back(job.plan->name_of(array));
  if (names.empty()) return;
  job.result->warnings.push_back(
      concat("there is Inf or NaN in ", short_list(names),
             " after the cast; if the source has none, choose a wider dtype"));
}

/// Throws if the plan has a tensor subclass, whose elements only its own code can read.
void require_plain_tensors(const Export& job) {
  const std::vector<int> arrays = job.plan->arrays_of(NodeKind::Tensor);
  const std::vector<bool> is_opaque = job.source->find_opaque(arrays);
  if (const auto first = std::ranges::find(is_opaque, true); first != is_opaque.end()) {
    const std::string key = job.plan->key_of(arrays[first - is_opaque.begin()]);
    fail({.code = ErrorCode::Unsupported, .key = key}, in_quotes(key),
         " is a tensor subclass, such as a quantized one or one rank's part of a DTensor, ",
         "which only its own code can read; leave it out with ", job.option_names().prefix, " or ",
         job.option_names().exclude);
  }
}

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

void require_fitting_options(const ConvertOptions& options) {
  const Target target = options.target;
  if (options.max_shard_bytes && (target == Target::Torch || target == Target::Shardkeep))
    fail(ErrorCode::Usage, "a largest shard size applies only to hf and safetensors; leave it out");
  if (options.companions != nullptr && target != Target::HuggingFace)
    fail(ErrorCode::Usage, "a config is copied only for hf; leave it out");
}

}  // namespace

Conversion convert(const ToolContext& context, const Stores& host_dirs,
                   const Destination& destination, const ConvertOptions& options) {
  require_fitting_options(options);
  const Target target = options.target;
  OpenedCheckpoint source(context, host_dirs);
  // A native checkpoint that stays as it is gets copied file for file, with every rank's state.
  const bool is_copy = target == Target::Shardkeep && source.manifest().format == Format::Native &&
                       options.choice.changes_nothing();
  ExportChoice choice = options.choice;
  if (is_copy) choice.from_rank = kLowestRank;  // only to count the tensors, as all are copied
  choice.drops_wrappers = target == Target::HuggingFace;
  const ExportPlan plan = ExportPlan::of(source.manifest(), choice);
  Conversion result;
  if (!is_copy) result.warnings = plan.warnings;
  result.tensors = static_cast<int>(std::ranges::count(plan.nodes, NodeKind::Tensor, &Node::kind));
  const Export job{.context = &context,
                   .source = &source,
                   .plan = &plan,
                   .options = &options,
                   .result = &result};
  if (!is_copy) require_plain_tensors(job);

  const StoreScope scope(*context.session, *destination.directory);
  if (target == Target::Shardkeep) {
    export_native_directory(job, *destination.directory, is_copy);
  } else if (target == Target::HuggingFace || options.max_shard_bytes) {
    export_safetensors_folder(job, *destination.directory);
  } else {
    export_file(job, destination);
  }
  warn_of_overflow(job);
  return result;
}

}  // namespace shardkeep
