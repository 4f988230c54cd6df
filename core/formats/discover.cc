#include "formats/discover.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "base/budget.h"
#include "base/contains.h"
#include "formats/dcp/index_reader.h"
#include "formats/file_kind.h"
#include "formats/model_folder.h"
#include "formats/native/whole_files.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

Names ending_in(const Names& names, std::initializer_list<std::string_view> suffixes) {
  Names found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    // macOS leaves such companions on foreign file systems.
    return !name.starts_with("._") &&
           std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
  });
  return found;
}

Names files_in_index(Store& store, const std::string& name) {
  return about_file(name, [&] {
    const std::string text = read_json_index_file(store, name).value_or("");
    require_no_lfs_pointer(text);
    return files_in_json_index(text);
  });
}

/// One file of a numbered set, as in model-00002-of-00005.safetensors.
struct Numbered {
  static constexpr std::string_view kOf = "-of-";
  static constexpr std::size_t kDigits = 5;

  std::string set;  // the name with a star for the number
  std::size_t count = 0;

  static std::optional<Numbered> of(const std::string& name) {
    const std::size_t at = name.rfind(kOf);
    if (at == std::string::npos || at < kDigits) return std::nullopt;
    const std::string count = name.substr(at + kOf.size(), kDigits);
    if (!is_number(name.substr(at - kDigits, kDigits)) || !is_number(count)) return std::nullopt;
    return Numbered{name.substr(0, at - kDigits) + "*" + name.substr(at), std::stoul(count)};
  }
};

/// The safetensors checkpoints in a directory, each under a name to show.
std::map<std::string, Names> safetensors_sets(Store& store, const Names& names) {
  std::map<std::string, Names> sets;
  std::set<std::string> indexed;
  for (const std::string& index : ending_in(names, {".json"})) {
    // A variant's is model.safetensors.index.fp16.json.
    if (index.find(".safetensors.index.") == std::string::npos) continue;
    sets[index] = files_in_index(store, index);
    indexed.insert(sets[index].begin(), sets[index].end());
  }
  for (const std::string& name : ending_in(names, {".safetensors"})) {
    if (indexed.contains(name)) continue;
    const auto numbered = Numbered::of(name);
    if (!numbered) {
      sets[name] = {name};
    } else {
      sets[name.starts_with("shard-") ? "shard-*" : numbered->set].push_back(name);
    }
  }
  return sets;
}

Discovery ambiguity(std::string message) { return {{}, std::move(message), ErrorCode::Other}; }

Discovery choose_set(const std::map<std::string, Names>& sets) {
  if (sets.size() > 1) {
    Names labels;
    for (const auto& [label, files] : sets) labels.push_back(label);
    return ambiguity(concat("the folder holds several checkpoints (", short_list(labels),
                            "); pass the file or the index of one, or remove the stale ones"));
  }
  const auto& [label, files] = *sets.begin();
  const auto numbered = Numbered::of(files.front());
  if (numbered && numbered->set == label && numbered->count > files.size()) {
    return ambiguity(concat("the folder has only ", files.size(), " of the files ", label));
  }
  return {files, ""};
}

Discovery named_file(Store& store, const std::string& name) {
  return {name.ends_with(".json") ? files_in_index(store, name) : Names{name}, ""};
}

/// What from_pretrained would load, if anything.
std::optional<Discovery> find_model(Store& store, const Names& names, const std::string& config) {
  if (const std::string named = config_string(config, "transformers_weights"); !named.empty()) {
    about_file(kConfigName, [&] { require_name_within(named); });
    return named_file(store, named);
  }
  // Adapters, variants and other side files are no candidates. But where there is a whole file
  // beside shards of the same name, one of them is stale, and nothing tells which.
  Names own;
  std::ranges::copy_if(names, std::back_inserter(own), [](const std::string& name) {
    const bool is_stale_shard = !name.starts_with("shard-") && Numbered::of(name);
    return is_model_file(name) && !is_stale_shard;
  });
  const std::string first = standard_model_file(names);
  if (first.find(".safetensors") != std::string::npos)
    return choose_set(safetensors_sets(store, own));
  if (first.empty()) return std::nullopt;
  if (const auto sets = safetensors_sets(store, own); !sets.empty()) {
    return ambiguity(concat("the folder holds both ", first, " and ", sets.begin()->first,
                            "; pass the path of the one, or move it away for the other"));
  }
  return named_file(store, first);
}

/// model.fp16.safetensors, and its shards and index.
bool is_variant(const std::string& label) {
  return (label.starts_with("model.") || label.starts_with("diffusion_pytorch_model.")) &&
         !label.ends_with("model.safetensors") && !label.ends_with("model.safetensors.index.json");
}

/// For a folder without any of transformers' own names.
std::optional<Discovery> find_other_safetensors(Store& store, const Names& names,
                                                const std::string& config) {
  std::map<std::string, Names> sets = safetensors_sets(store, names);
  if (sets.empty()) return std::nullopt;
  if (std::ranges::any_of(sets, [](const auto& set) {
        return set.first.starts_with("diffusion_pytorch_model.s");
      })) {
    std::erase_if(sets, [](const auto& set) { return is_variant(set.first); });
  }
  const std::string label = sets.begin()->first;
  if (sets.size() > 1 || is_model_file(sets.begin()->second.front())) return choose_set(sets);
  for (const std::string& name : names) {
    const bool is_twin = name == "adapter_model.bin" || name == "diffusion_pytorch_model.bin";
    if (is_checkpoint_file(name) && !name.ends_with(".safetensors") && !is_twin &&
        !is_training_file(name)) {
      return ambiguity(
          concat("the folder holds both ", label, " and ", name, "; pass the path of one"));
    }
  }
  const bool is_adapter = label.starts_with("adapter_model");
  const bool is_side_file = !config_string(config, "model_type").empty() ||
                            (is_adapter && !contains(names, "adapter_config.json"));
  if (is_side_file || is_variant(label)) {
    return ambiguity(concat("the folder has no ", kSafetensorsName, " or pytorch_model.bin, only ",
                            label,
                            ", which transformers would not take for the model; pass the path of ",
                            "that file if you mean it"));
  }
  return choose_set(sets);
}

bool seems_checkpoint(Store& store, const std::string& directory) {
  try {
    const Listing listing = Listing::of(store.list(directory));
    return listing.has_commit() ||
           !ending_in(listing.others, {".safetensors", "pytorch_model.bin"}).empty();
  } catch (const Error&) {
    return false;  // it is a file, or closed to this user
  }
}

std::string describe_contents(Store& store, const Listing& listing) {
  Names inside = ending_in(listing.others, {".pt", ".pth", ".ckpt", ".bin"});
  for (std::size_t i = 0; i < std::min(listing.others.size(), limits::kFoldersForHint); ++i) {
    if (seems_checkpoint(store, listing.others[i])) inside.push_back(listing.others[i] + "/");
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

}  // namespace

Discovery discover_at_file(Store& store) {
  if (store.path_of("").ends_with(".distcp")) {
    return {{}, "this file is a part of a checkpoint; pass the directory that was saved to"};
  }
  const auto head = read_file(store, "", kFileKindBytes);
  if (!head) return {};
  if (kind_of_file(*head) != FileKind::JsonIndex) return {{""}, ""};
  Names files = files_in_index(store, "");
  for (std::string& file : files) file.insert(0, "../");
  return {files, ""};
}

Discovery discover_in_directory(Store& store, const Listing& listing) {
  if (!listing.exists) return {};
  for (const std::string& id : listing.manifest_ids) {
    if (is_half_written(store, listing, id) || !open_if_present(store, manifest_name(id))) continue;
    return {{},
            concat(manifest_name(id), ", the record of the last save, is damaged or cut short; ",
                   "restore it from a copy"),
            ErrorCode::Damaged};
  }
  const Names& names = listing.others;
  const std::string config =
      contains(names, kConfigName)
          ? read_file(store, kConfigName, limits::kCompanionBytes).value_or("")
          : "";
  std::optional<Discovery> found = find_model(store, names, config);
  if (!listing.highest_id().empty() || !listing.stock_data.empty()) {
    const std::string way_out =
        found ? concat("; for its ", standard_model_file(names), ", pass that file") : "";
    return {
        {},
        !listing.highest_id().empty()
            ? "it holds only parts of a save that never finished" + way_out
            : "it has data files of stock DCP but no .metadata, so that save never finished; or "
              "each host saved to its own directory, and rank 0's is not among those that load" +
                  way_out,
        ErrorCode::Unfinished};
  }
  if (!found) found = find_other_safetensors(store, names, config);

  const auto step = std::ranges::find_if(names, [](const std::string& name) {
    return name.starts_with("step-") && is_number(name.substr(name.find('-') + 1));
  });
  const auto file = std::ranges::find_if(names, [](const std::string& name) {
    return is_checkpoint_file(name) && !is_training_file(name);
  });
  if (step != names.end() && file != names.end()) {
    return ambiguity(concat("the folder holds several checkpoints (", *file, ", ", *step,
                            "/); pass the path of the file", advice(Advice::ChooseStep, ", or ")));
  }
  if (found) return *found;
  const bool has_xla_step = std::ranges::any_of(names, [&](const std::string& name) {
    return is_number(name) && seems_checkpoint(store, name);
  });
  return {{},
          describe_contents(store, listing),
          ErrorCode::NoCheckpoint,
          step != names.end() || has_xla_step};
}

Discovery discover_all_safetensors(const Listing& listing) {
  return {ending_in(listing.others, {".safetensors"}),
          listing.exists ? "the directory holds no safetensors file" : ""};
}

std::size_t size_of_set(const std::string& name) {
  const auto numbered = Numbered::of(name);
  if (!numbered) return 1;
  // DCP's writer numbers the files of each rank, and does not tell how many ranks there are.
  return std::max<std::size_t>(numbered->count, name.starts_with("shard-") ? 2 : 1);
}

Names describe_partial_sets(const Names& names) {
  std::map<std::string, Names> sets;
  for (const std::string& name : names) {
    if (const auto numbered = Numbered::of(name)) sets[numbered->set].push_back(name);
  }
  Names sentences;
  for (const auto& [set, files] : sets) {
    // DCP's writer numbers the files of all ranks together.
    if (set.starts_with("shard-") || files.size() >= size_of_set(files.front())) continue;
    sentences.push_back(concat("the folder has only ", files.size(), " of the files ", set));
  }
  return sentences;
}

TypedHeader read_header(Store& store, const std::string& name) {
  return about_file(name, [&]() -> TypedHeader {
    const auto file = open_if_present(store, name);
    if (!file) throw Error("the file is missing; restore or download it", ErrorCode::FileNotFound);
    const auto typed = [&](Format format, std::string bytes) {
      return TypedHeader{format, {name, file->size(), std::move(bytes)}};
    };
    if (is_dcp_index_name(name)) {
      require_within(file->size(), limits::kPickleBytes, "bytes in an index of stock DCP");
      return typed(Format::StockDcp, read_range(*file, 0, file->size()));
    }
    switch (kind_of_file(read_range(*file, 0, std::min(file->size(), kFileKindBytes)))) {
      case FileKind::TorchZip: return typed(Format::TorchSave, read_torch_zip_header(*file));
      case FileKind::TorchLegacy: return typed(Format::TorchSave, read_torch_legacy_header(*file));
      case FileKind::Safetensors: return typed(Format::Safetensors, read_safetensors_header(*file));
      case FileKind::JsonIndex: break;
    }
    fail_damaged("it is JSON, and not the weights that its name promises; download it again");
  });
}

Manifest read_foreign(std::vector<TypedHeader> headers, int rank) {
  const Format format = headers.front().first;
  std::vector<Header> alike;
  for (auto& [its_format, header] : headers) {
    if (its_format != format) fail(header.file, " is of another format than the files beside it");
    alike.push_back(std::move(header));
  }
  if (format == Format::TorchSave) return read_torch_files(alike);
  if (format == Format::Safetensors) return read_safetensors(alike);
  Manifest manifest = read_stock_indexes(alike, rank);
  if (alike.size() == 1) manifest.stock_index = std::move(alike.front().bytes);
  return manifest;
}

}  // namespace shardkeep
