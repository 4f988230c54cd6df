#include "tools/convert.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "engine/store_scope.h"
#include "tools/exporters.h"
#include "tools/keys.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_for_existing(const std::string& what) {
  throw Error(what +
                  " is there already; choose another path, or pass --force (in Python, force=True) "
                  "to replace it",
              Cause::AlreadyExists);
}

std::string real_path(const std::string& path) {
  std::error_code error;
  const auto real = path.starts_with('/') ? std::filesystem::canonical(path, error) : "";
  return real.empty() ? path : real.string();
}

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
         " is a tensor subclass, such as a quantized ",
         "one, which only its own code can read; leave it out with --prefix or --exclude");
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
  std::vector<std::string> existing;
  if (std::ranges::count(parent.list("").value_or(existing), destination.name) > 0)
    existing.push_back(destination.name);
  Output output = job.replacing(parent, existing);
  (job.options->target == Target::Torch ? export_torch_file : export_safetensors_file)(
      job, output, destination.name);
  output.publish();
  job.result->files.push_back(destination.name);
}

void export_checkpoint(const Export& job, Store& directory, bool is_gathered) {
  const Listing listing = list_destination(directory);
  const auto would_be_hidden = std::ranges::find_if(listing.others, [](const std::string& name) {
    return name.ends_with(".safetensors") || name.starts_with("pytorch_model") ||
           is_step_name(name);
  });
  const bool is_taken = !listing.highest_id().empty() || !listing.dcp_indexes.empty();
  for (const Store* part : job.source->store().parts()) {
    if (part->path_of("") == directory.path_of(""))
      fail("the destination is one of the sources; choose another path");
  }
  if (would_be_hidden != listing.others.end()) {
    fail(directory.path_of(*would_be_hidden),
         " is another checkpoint, which this one would hide; choose another path");
  }
  if (is_taken && !job.options->overwrites)
    fail_for_existing("a checkpoint in " + directory.path_of(""));
  (is_gathered ? gather_own : export_own)(job, directory);
}

}  // namespace

Listing list_destination(Store& directory) {
  try {
    return list_checkpoint(directory);
  } catch (const Error& error) {
    if (error.cause() != Cause::NotADirectory) throw;
    fail(directory.path_of(""),
         " is a file, or runs through one, but this format is a directory; choose another path");
  }
}

Output Export::replacing(Store& store, std::vector<std::string> existing) const {
  std::set<std::string> sources;
  const Manifest& manifest = source->manifest();
  for (int file = 0; file < std::ssize(manifest.files); ++file)
    sources.insert(real_path(source->store().path_of(manifest.file_name(file))));
  for (const std::string& name : existing) {
    if (sources.contains(real_path(store.path_of(name))) ||
        Listing::of(std::vector{name}).others.empty()) {
      fail(store.path_of(name),
           " is a file of a checkpoint that is being read; choose another path");
    }
  }
  if (!existing.empty() && !options->overwrites)
    fail_for_existing(concat(short_list(existing), " in ", store.path_of("")));
  return {store, std::move(existing), context->memory / 4, context->session->clock()};
}

Conversion convert(const ToolContext& context, const Stores& parts, const Destination& destination,
                   const ConvertOptions& options) {
  const Target target = options.target;
  if (options.max_shard_bytes && (target == Target::Torch || target == Target::Shardkeep)) {
    fail("a largest shard size applies only to hf and safetensors; leave it out");
  }
  if (options.companions != nullptr && target != Target::HuggingFace)
    fail("a config is copied only for hf; leave it out");
  Opened source(context, parts);
  const bool is_gathered = target == Target::Shardkeep && source.manifest().format == Format::Own &&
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
