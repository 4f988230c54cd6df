#include "tools/convert/destination.h"

#include <algorithm>

#include "base/contains.h"
#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/discover.h"
#include "formats/file_kind.h"
#include "formats/format_table.h"
#include "formats/model_folder.h"
#include "formats/native/manifest_json.h"
#include "store/subdirectory.h"
#include "tools/paths.h"
#include "tools/verify.h"
#include "transfer/file_identity.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

ErrorDetails conflict_at(const std::string& path) {
  return {.code = ErrorCode::Conflict, .path = path};
}

/// Throws unless the caller has allowed an earlier output to be replaced. See fail_to_replace().
void require_force(const Export& job, const std::string& path, const std::string& what = "") {
  if (job.options->overwrites) return;
  fail({.code = ErrorCode::AlreadyExists, .path = path}, what, path,
       " is there already; choose another path, or pass ", job.option_names().force,
       " to replace an earlier output");
}

/// Lists a destination that has to be a directory, or missing.
Listing list_destination(Store& directory) {
  try {
    return list_checkpoint(directory);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotADirectory) throw;
    fail(conflict_at(directory.path_of("")), directory.path_of(""),
         " is a file, or runs through one, but this format is a directory; choose another path");
  }
}

/// Whether `directory` is the one in which `source` has the file `name`. No comparison of paths can
/// tell, with mounts and URLs, so it writes a file on one side and looks for it on the other.
bool is_same_directory(const Export& job, Store& directory, Store& source,
                       const std::string& name) {
  const std::string probe = unpublished_name(job.context->session->clock());
  write_file(directory, probe, bytes_of("?"));
  const std::string beside = name.empty() ? "../" : name.substr(0, name.rfind('/') + 1);
  bool is_same = true;  // unless it is known not to be
  succeeds([&] { is_same = open_if_present(source, beside + probe) != nullptr; });
  directory.remove(probe);
  return is_same;
}

/// Throws if one of these files in `directory` is a file of `source`.
void require_no_file_of(const Export& job, OpenedCheckpoint& source, Store& directory,
                        const Names& names) {
  const Manifest& manifest = source.manifest();
  if (!traits_of(manifest.format).is_model_weights) return;
  for (const std::string& name : names) {
    const std::int64_t size = directory.open(name)->size();
    const std::size_t slash = name.rfind('/');
    Subdirectory folder(directory, slash == std::string::npos ? "" : name.substr(0, slash));
    for (int file = 0; file < std::ssize(manifest.files); ++file) {
      const std::string source_file = manifest.file_name(file);
      for (Store* host_dir : source.store().host_dirs()) {
        const auto opened = open_if_present(*host_dir, source_file);
        if (!opened || opened->size() != size ||
            sample_file(*host_dir, source_file) != sample_file(directory, name))
          continue;
        // The two have the same bytes, as far as a sample shows. A link may lead anywhere.
        if (host_dir->is_link(source_file) ||
            is_same_directory(job, folder, *host_dir, source_file)) {
          fail(conflict_at(directory.path_of(name)), directory.path_of(name),
               " is a file of a checkpoint that is being read; choose another path");
        }
      }
    }
  }
}

void require_no_source(const Export& job, Store& directory, const Names& names) {
  for (OpenedCheckpoint* source : job.sources) require_no_file_of(job, *source, directory, names);
}

/// Whether the directory has any file of a native checkpoint or of stock DCP's.
bool holds_checkpoint(const Listing& listing) {
  return !listing.highest_id().empty() || !listing.dcp_indexes.empty() ||
         !listing.stock_data.empty();
}

/// Whether a file of the checkpoint `id` has other bytes than its save wrote, or is now a link.
bool has_been_changed(const Export& job, Store& directory, const std::string& id) {
  ToolContext context = *job.context;
  context.prefer = Prefer::Checkpoint;
  Names files{manifest_name(id), kDcpIndexName, data_directory(id)};
  const Verification found = verify_one(context, {&directory}, VerifyOptions{}, files);
  const auto is_link = [&](const std::string& name) { return directory.is_link(name); };
  const auto is_damage = [](const Verification::Problem& problem) {
    return problem.kind == Verification::Problem::Kind::Damaged;
  };
  return std::ranges::any_of(files, is_link) || std::ranges::any_of(found.problems, is_damage);
}

/// The mode of a source's file, without the read bits of those who cannot reach it. Directories
/// that hold the `destination` too do not count, as they guard both alike.
int reachable_mode(Store& source, const std::string& file, const std::string& destination) {
  int mode = source.mode(file).value_or(FileMode::kOpenToAll);
  const auto pass_through = [&](const std::string& directory) {
    mode &= readers_through(source, directory);
  };
  const std::size_t slash = file.rfind('/');
  if (slash != std::string::npos && !file.starts_with("../"))
    pass_through(file.substr(0, slash + 1));
  std::string path = source.path_of("");
  std::string up;
  for (; path.starts_with('/') && !(destination + "/").starts_with(path + "/"); up += "../") {
    const bool is_file = up.empty() && (file.empty() || file.starts_with("../"));
    if (!is_file) pass_through(up);
    path.erase(path.rfind('/'));
  }
  return mode;
}

}  // namespace

void fail_to_replace(const std::string& path, const std::string& what) {
  fail({.code = ErrorCode::AlreadyExists, .path = path}, what, path,
       " is there already, and shardkeep replaces only what it has written itself, in the same ",
       "format, with no byte changed since; choose another path, or move that away");
}

Names check_file_destination(const Export& job, Store& parent, const std::string& name) {
  const Names names = parent.list("").value_or(Names{});
  if (Listing::of(Names{name}).others.empty()) {
    fail({.code = ErrorCode::Usage, .path = parent.path_of(name)}, name,
         " is the name of one of a checkpoint's own files; choose another path");
  }
  const bool is_second_model =
      (contains(kStandardModelFiles, name) && holds_checkpoint(Listing::of(names))) ||
      (name == kSafetensorsName && contains(names, kSafetensorsIndexName) &&
       !contains(names, name));
  if (is_second_model) {
    fail(conflict_at(parent.path_of("")), parent.path_of(""), " holds a checkpoint, and with ",
         name, " beside it a load could not ", "tell which is meant; choose another path");
  }
  if (!contains(names, name)) return {};
  if (!parent.is_link(name)) require_no_source(job, parent, {name});
  require_force(job, parent.path_of(name));
  const bool is_empty = !parent.is_link(name) && parent.open(name)->size() == 0;
  const bool is_converted = job.options->target == Target::Torch
                                ? has_torch_stamp(parent, name)
                                : has_safetensors_stamp(parent, name);
  if (!is_converted && !is_empty) fail_to_replace(parent.path_of(name));
  return {name};
}

bool is_unchanged_torch_file(const ToolContext& context, Store& parent, const std::string& name) {
  const StoreScope scope(*context.session, parent);
  return open_if_present(parent, name) && has_torch_stamp(parent, name);
}

bool clear_unfinished_export(const ToolContext& context, Store& directory) {
  const StoreScope scope(*context.session, directory);
  const Names names = directory.list("").value_or(Names{});
  if (!ending_in(names, {".index.json"}).empty()) return false;
  for (const std::string& name : names) {
    const bool is_weights = name == "adapter_model.safetensors" ||
                            (is_model_file(name) && name.ends_with(".safetensors"));
    if (is_weights || unpublished_id(name)) directory.remove(name);
  }
  return true;
}

void remove_export(const ToolContext& context, Store& directory) {
  clear_unfinished_export(context, directory);
  const StoreScope scope(*context.session, directory);
  for (const std::string& index :
       ending_in(directory.list("").value_or(Names{}), {".index.json"})) {
    const std::optional<FolderRecord> record = read_folder_record(directory, index);
    if (!record) continue;
    // The index goes last, as nothing else tells which files are the export's.
    for (const auto& [name, entry] : record->files) {
      if (name == index || leads_through_link(directory, name)) continue;
      directory.remove(name);
      if (const std::size_t slash = name.rfind('/'); slash != std::string::npos)
        directory.remove_directory(name.substr(0, slash));
    }
    directory.remove(index);
  }
  directory.remove_directory("");
}

const char* folder_kind(const Export& job) {
  return job.options->target == Target::HuggingFace ? "hf" : "safetensors";
}

EarlierFolder check_folder_destination(const Export& job, Store& directory) {
  const Listing listing = list_destination(directory);
  if (holds_checkpoint(listing) || std::ranges::any_of(listing.others, is_native_step_name) ||
      holds_other_stacks_checkpoint(directory, listing)) {
    fail(conflict_at(directory.path_of("")), directory.path_of(""),
         " holds a checkpoint of another format, and a load could not tell ",
         "which is meant; choose another path");
  }
  if (job.options->target == Target::HuggingFace && !job.is_adapter() &&
      contains(listing.others, std::string("adapter_config.json"))) {
    fail(conflict_at(directory.path_of("")), directory.path_of(""),
         " holds an adapter, which from_pretrained would put on top of this model; choose another "
         "path");
  }
  const FolderRecord record =
      read_folder_record(directory, job.index_name()).value_or(FolderRecord{});
  EarlierFolder earlier;
  for (const std::string& name : listing.others) {
    if (!is_model_file(name) && !name.starts_with(job.weights_name())) continue;
    if (!record.files.contains(name) || record.kind != folder_kind(job))
      fail_to_replace(directory.path_of(name));
    if (name != job.index_name()) earlier.weights.push_back(name);
  }
  if (record.files.empty()) return earlier;
  Names present;
  for (const auto& [name, entry] : record.files) {
    if (!leads_through_link(directory, name) && open_if_present(directory, name))
      present.push_back(name);
  }
  require_no_source(job, directory, present);
  require_force(job, directory.path_of(""), "a model in ");
  for (const auto& [name, entry] : record.files) {
    const bool is_unchanged = matches_record(directory, name, entry);
    if (!contains(earlier.weights, name)) {
      if (is_unchanged) earlier.files.emplace(name, entry);
    } else if (!is_unchanged) {
      fail_to_replace(directory.path_of(name));
    }
  }
  return earlier;
}

std::string check_checkpoint_destination(const Export& job, Store& directory) {
  const Listing listing = list_destination(directory);
  const auto other = std::ranges::find_if(listing.others, [](const std::string& name) {
    return name.ends_with(".safetensors") || name.starts_with("pytorch_model") ||
           is_step_name(name);
  });
  if (other != listing.others.end()) {
    fail(conflict_at(directory.path_of(*other)), directory.path_of(*other),
         " is another checkpoint, which this one would hide; choose another path");
  }
  if (listing.manifest_ids.empty() && listing.dcp_indexes.empty() &&
      holds_other_stacks_checkpoint(directory, listing)) {
    fail(conflict_at(directory.path_of("")), directory.path_of(""),
         " holds a checkpoint of another stack, which this one would hide; choose another path");
  }
  if (!holds_checkpoint(listing)) return "";
  // No two saves have one id, so this is the source, or a plain copy that cannot be told from it.
  for (const OpenedCheckpoint* source : job.sources) {
    const std::string& id = source->manifest().id;
    if (!contains(listing.manifest_ids, id) && !contains(listing.data_ids, id)) continue;
    fail(conflict_at(directory.path_of("")),
         "the destination is one of the sources; choose another path");
  }
  const StoredManifest earlier =
      find_newest_manifest(directory, listing).value_or(StoredManifest{});
  const auto is_other = [&](const std::string& id) { return id != earlier.id; };
  const bool is_converted = !earlier.id.empty() && summarize_manifest(earlier.text).is_converted;
  if (!listing.stock_data.empty() || (!is_converted && !listing.manifest_ids.empty()) ||
      (!listing.dcp_indexes.empty() &&
       DcpIndexes::read(directory, listing).save_id != earlier.id) ||
      (earlier.id.empty() && !listing.dcp_indexes.empty())) {
    fail_to_replace(directory.path_of(""), "a checkpoint in ");
  }
  if (std::ranges::any_of(listing.manifest_ids, is_other) ||
      std::ranges::any_of(listing.data_ids, is_other)) {
    fail(conflict_at(directory.path_of("")), directory.path_of(""),
         " holds files of an interrupted save; choose another path, or remove ",
         "them with `shardkeep gc`");
  }
  if (earlier.id.empty()) return "";
  require_force(job, directory.path_of(""), "a checkpoint in ");
  if (has_been_changed(job, directory, earlier.id))
    fail_to_replace(directory.path_of(""), "a checkpoint in ");
  return manifest_name(earlier.id);
}

FileMode mode_for_tensors(const Export& job, Store& directory, const std::string& replaced) {
  FileMode mode;
  if (!replaced.empty()) mode.exact = directory.mode(replaced);
  for (OpenedCheckpoint* source : job.sources) {
    const Manifest& manifest = source->manifest();
    for (Store* host_dir : manifest.files.empty() ? Stores{} : source->store().host_dirs())
      mode.source &= reachable_mode(*host_dir, manifest.file_name(0), directory.path_of(""));
  }
  return mode;
}

}  // namespace shardkeep
