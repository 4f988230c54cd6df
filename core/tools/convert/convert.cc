#include "tools/convert/convert.h"

#include <algorithm>

#include "directory/store_scope.h"
#include "store/subdirectory.h"
#include "tools/convert/destination.h"

namespace shardkeep {
namespace {

/// Gives the files that a save creates a mode.
class ModeSettingStore final : public Subdirectory {
 public:
  ModeSettingStore(Store& store, FileMode mode) : Subdirectory(store, ""), mode_(mode) {}

  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override {
    auto file = Subdirectory::create(name, plan);
    mode_.apply(*this, name);
    return file;
  }
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override {
    Subdirectory::replace(name, scratch, contents);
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

void require_plain_tensors(const Export& job) {
  const std::vector<int> arrays = job.plan->arrays_of(NodeKind::Tensor);
  const std::vector<bool> is_opaque = job.source->find_opaque(arrays);
  if (const auto first = std::ranges::find(is_opaque, true); first != is_opaque.end()) {
    fail(job.plan->name_of(arrays[first - is_opaque.begin()]),
         " is a tensor subclass, such as a quantized one or one rank's part of a DTensor, ",
         "which only its own code can read; leave it out with --prefix or --exclude");
  }
}

void export_file(const Export& job, const Destination& destination) {
  bool is_directory = false;
  succeeds([&] { is_directory = destination.directory->list("").has_value(); });
  if (is_directory) {
    fail(destination.directory->path_of(""),
         " is a directory, but this format is one file; add the file's name to the path");
  }
  Store& parent = *destination.parent;
  const std::vector<std::string> existing = check_file_destination(job, parent, destination.name);
  Output output = job.output(parent, existing, mode_for_tensors(job, parent, ""));
  (job.options->target == Target::Torch ? export_torch_file : export_safetensors_file)(
      job, output, destination.name);
  output.publish();
  job.result->files.push_back(destination.name);
}

void export_checkpoint(const Export& job, Store& directory, bool is_gathered) {
  const std::string replaced = check_checkpoint_destination(job, directory);
  const auto store =
      std::make_shared<ModeSettingStore>(directory, mode_for_tensors(job, directory, replaced));
  job.context->session->keep_alive(store);
  (is_gathered ? gather_own : export_own)(job, *store);
}

}  // namespace

Conversion convert(const ToolContext& context, const Stores& parts, const Destination& destination,
                   const ConvertOptions& options) {
  const Target target = options.target;
  if (options.max_shard_bytes && (target == Target::Torch || target == Target::Shardkeep)) {
    fail("a largest shard size applies only to hf and safetensors; leave it out");
  }
  if (options.companions != nullptr && target != Target::HuggingFace)
    fail("a config is copied only for hf; leave it out");
  Opened source(context, parts);
  const bool is_gathered = target == Target::Shardkeep &&
                           source.manifest().format == Format::Native &&
                           options.choice.changes_nothing();
  ExportChoice choice = options.choice;
  if (is_gathered) choice.from_rank = kLowestRank;  // only to count the tensors, as all are copied
  choice.drops_wrappers = target == Target::HuggingFace;
  const ExportPlan plan = ExportPlan::of(source.manifest(), choice);
  Conversion result;
  if (!is_gathered) result.warnings = plan.warnings;
  result.tensors = static_cast<int>(std::ranges::count(plan.nodes, NodeKind::Tensor, &Node::kind));
  const Export job{&context, &source, &plan, &options, &result};
  if (!is_gathered) require_plain_tensors(job);

  const StoreScope scope(*context.session, *destination.directory);
  if (target == Target::Shardkeep) {
    export_checkpoint(job, *destination.directory, is_gathered);
  } else if (target == Target::HuggingFace || options.max_shard_bytes) {
    export_safetensors_folder(job, *destination.directory);
  } else {
    export_file(job, destination);
  }
  warn_of_overflow(job);
  return result;
}

}  // namespace shardkeep
