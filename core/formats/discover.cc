// Goes through the table of formats, and says what a directory holds if no format finds anything.
#include "formats/discover.h"

#include <algorithm>

#include "base/advice.h"
#include "formats/file_kind.h"
#include "formats/foreign_run.h"
#include "formats/model_folder.h"
#include "formats/safetensors/safetensors.h"
#include "formats/whole_files.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

bool is_own_step_name(const std::string& name) {
  return name.starts_with("step-") && is_number(name.substr(name.find('-') + 1));
}

/// The first answer that any format gives to one of the two questions about a directory. If the
/// directory has a step of shardkeep's, the formats of other stacks, such as Orbax, are not asked.
std::optional<Discovery> ask_formats(
    decltype(&FormatRow::discover) question,
    Store& store,  // NOLINT(misc-const-correctness): it is passed on
    const Listing& listing) {
  const bool has_own_step = std::ranges::any_of(listing.others, is_own_step_name);
  for (const FormatRow* row : format_table()) {
    if (row->*question == nullptr || (has_own_step && row->find_steps != nullptr)) continue;
    if (auto answer = (row->*question)(store, listing)) return answer;
  }
  return std::nullopt;
}

/// The names in a subdirectory. Empty if it is a file, or closed to this user.
Listing look_into(Store& store, const std::string& directory) {
  Listing listing;
  succeeds([&] { listing = Listing::of(store.list(directory)); });
  return listing;
}

/// Whether a directory looks like a checkpoint of shardkeep's, of DCP's or of a model.
bool seems_checkpoint(const Listing& listing) {
  return listing.has_commit() ||
         !ending_in(listing.others, {".safetensors", "pytorch_model.bin"}).empty();
}

/// Whether a directory looks like a checkpoint of another stack, such as DeepSpeed or Orbax.
bool seems_other_stacks(const Listing& listing) {
  return std::ranges::any_of(format_table(), [&](const FormatRow* row) {
    return row->recognises_directory != nullptr && row->recognises_directory(listing.others);
  });
}

/// The message for a directory that is no checkpoint. It points to any that lie one level below.
std::string describe_contents(Store& store, const Listing& listing) {
  Names inside = ending_in(listing.others, {".pt", ".pth", ".ckpt", ".bin"});
  for (std::size_t i = 0; i < std::min(listing.others.size(), limits::kFoldersForHint); ++i) {
    const Listing below = look_into(store, listing.others[i]);
    if (seems_checkpoint(below) || seems_other_stacks(below))
      inside.push_back(listing.others[i] + "/");
  }
  if (inside.size() > 1) {
    return concat("the folder holds several checkpoints (", short_list(inside), "); pass one");
  }
  if (inside.size() == 1)
    return concat("the folder is no checkpoint; did you mean ", inside[0], " in it?");
  if (listing.others.empty()) return "the directory holds no checkpoint";
  return "the directory holds no checkpoint, only " + short_list(listing.others) +
         "; pass the very path that was saved to";
}

/// Throws, and names a tensor of the file if an index beside it tells of one.
[[noreturn]] void fail_for_missing_file(Store& store, const std::string& name) {
  std::string key;
  succeeds([&] {
    for (const std::string& index : ending_in(store.list("").value_or(Names{}), {".index.json"})) {
      for (const auto& [tensor, file] :
           weight_map_in(read_json_index_file(store, index).value_or(""))) {
        if (file == name && key.empty()) key = tensor;
      }
    }
  });
  fail({.code = ErrorCode::FileLost, .key = key}, "the file is missing",
       key.empty() ? "" : concat(", and with it ", in_quotes(key)), "; restore or download it");
}

/// One of a format's reading functions, for a format that another rank may have named. Throws if
/// there is no such format, or if it has no such function.
template <typename Function>
Function reader_of(Format format, Function FormatRow::* reader) {
  const bool is_known = static_cast<std::size_t>(format) < format_table().size();
  if (!is_known || row_of(format).*reader == nullptr) {
    fail(ErrorCode::Mismatch,
         "another rank names a format that this one cannot read; run one shardkeep version on all");
  }
  return row_of(format).*reader;
}

}  // namespace

Discovery discover_at_file(Store& store) {
  if (!ending_in({store.path_of("")}, {".distcp", ".ocdbt", "/_METADATA", "/_CHECKPOINT_METADATA"})
           .empty()) {
    return {.why_none = "this file is a part of a checkpoint; pass the directory that was saved to",
            .code = ErrorCode::Usage};
  }
  const auto head = read_file(store, "", kFileHeadBytes);
  if (!head) return {};
  if (format_of_file(*head)) return {.files = {""}};
  Names files = files_in_index(store, "");
  for (std::string& file : files) file.insert(0, "../");
  return {.files = files};
}

Discovery discover_in_directory(Store& store, const Listing& listing) {
  if (!listing.exists) return {};
  if (auto why = ask_formats(&FormatRow::explain_broken_save, store, listing)) return *why;
  const std::optional<Discovery> found = ask_formats(&FormatRow::discover, store, listing);

  // The directory may also be the root of a run.
  const Names& names = listing.others;
  const auto step = std::ranges::find_if(names, is_own_step_name);
  const auto file = std::ranges::find_if(names, [](const std::string& name) {
    return is_checkpoint_file(name) && !is_training_file(name);
  });
  if (step != names.end() && file != names.end()) {
    return {
        .why_none = concat("the folder holds several checkpoints (", *file, ", ", *step,
                           "/); pass the path of the file", advice(Advice::ChooseStep, ", or ")),
        .code = ErrorCode::Conflict};
  }
  if (found) return *found;
  const bool has_xla_step = std::ranges::any_of(names, [&](const std::string& name) {
    return is_number(name) && seems_checkpoint(look_into(store, name));
  });
  bool is_run = step != names.end() || has_xla_step;
  if (!is_run) {
    ForeignRun run = find_foreign_run(store, names, StepSearch::Any);
    if (!run.why_none.empty()) return {.why_none = std::move(run.why_none), .code = run.code};
    is_run = !run.steps.empty();
  }
  return {.why_none = describe_contents(store, listing), .is_run = is_run};
}

bool holds_other_stacks_checkpoint(Store& store, const Listing& listing) {
  if (seems_other_stacks(listing)) return true;
  const ForeignRun run = find_foreign_run(store, listing.others, StepSearch::Any);
  if (!run.steps.empty() || !run.why_none.empty()) return true;
  return std::ranges::any_of(format_table(), [&](const FormatRow* row) {
    return row->find_steps != nullptr && row->discover(store, listing).has_value();
  });
}

TypedHeader read_header(Store& store, const std::string& name, std::optional<Format> discovered) {
  const std::string path = store.path_of(name);
  if (discovered) {
    const auto file = store.open(name);
    return {*discovered,
            {.file = name,
             .file_size = file->size(),
             .bytes = reader_of(*discovered, &FormatRow::read_discovered)(store, name, *file),
             .path = path}};
  }
  return about_file(name, path, [&] {
    const auto file = open_if_present(store, name);
    if (!file) fail_for_missing_file(store, name);
    std::string head;
    std::optional<Format> format = format_of_name(name);
    if (!format) {
      head = read_range(*file, 0, std::min(file->size(), kFileHeadBytes));
      format = format_of_file(head);
    }
    if (!format)
      fail_damaged("it is JSON, and not the weights that its name promises; download it again");
    return TypedHeader(*format, {.file = name,
                                 .file_size = file->size(),
                                 .bytes = row_of(*format).read_header(*file, head),
                                 .path = path});
  });
}

Manifest read_foreign(std::vector<TypedHeader> headers, int rank) {
  const Format format = headers.front().first;
  std::vector<Header> alike;
  for (auto& [its_format, header] : headers) {
    if (its_format != format) {
      fail({.code = ErrorCode::Conflict, .path = header.path}, header.file,
           " is of another format than the files beside it");
    }
    alike.push_back(std::move(header));
  }
  return reader_of(format, &FormatRow::build_manifest)(std::move(alike), rank);
}

}  // namespace shardkeep
