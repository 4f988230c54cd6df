// Chooses among the files of weights in a folder, by the conventions of transformers and diffusers.
#include "formats/model_search.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/contains.h"
#include "formats/file_kind.h"
#include "formats/model_folder.h"
#include "formats/safetensors/safetensors.h"
#include "formats/whole_files.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// The text of the folder's config.json. Empty if it has none.
std::string read_model_config(Store& store, const Names& names) {
  if (!contains(names, kConfigName)) return "";
  return read_file(store, kConfigName, limits::kCompanionBytes).value_or("");
}

/// One file of a numbered set, as in model-00002-of-00005.safetensors.
struct Numbered {
  static constexpr std::string_view kOf = "-of-";
  static constexpr std::size_t kDigits = 5;

  std::string set;        // the name with a star for the number
  std::size_t count = 0;  // of the files in the set

  static std::optional<Numbered> of(const std::string& name) {
    const std::size_t at = name.rfind(kOf);
    if (at == std::string::npos || at < kDigits) return std::nullopt;
    const std::string count = name.substr(at + kOf.size(), kDigits);
    if (!is_number(name.substr(at - kDigits, kDigits)) || !is_number(count)) return std::nullopt;
    return Numbered{.set = name.substr(0, at - kDigits) + "*" + name.substr(at),
                    .count = std::stoul(count)};
  }
};

/// Groups the safetensors files among `names` into checkpoints, each under a label for messages: by
/// an index, by their numbering, or as single files.
std::map<std::string, Names> safetensors_sets(Store& store, const Names& names) {
  std::map<std::string, Names> sets;
  std::set<std::string> indexed;
  for (const std::string& index : ending_in(names, {".json"})) {
    // A variant's index has a name like model.safetensors.index.fp16.json.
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

/// The answer for a folder where only the user can tell which files are meant.
Discovery ambiguity(std::string message) {
  return {.why_none = std::move(message), .code = ErrorCode::Conflict};
}

/// The files of the one checkpoint among `sets`, which must not be empty.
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
    return {.why_none = concat("the folder has only ", files.size(), " of the files ", label),
            .code = ErrorCode::FileLost};
  }
  return {.files = files};
}

/// The file itself, or if it is an index, the files that it names.
Discovery named_file(Store& store, const std::string& name) {
  return {.files = name.ends_with(".json") ? files_in_index(store, name) : Names{name}};
}

/// The files that transformers' from_pretrained would load, if any.
std::optional<Discovery> find_standard_model(Store& store, const Names& names,
                                             const std::string& config) {
  if (const std::string named = config_string(config, "transformers_weights"); !named.empty()) {
    about_file(kConfigName, store.path_of(kConfigName), [&] { require_name_within(named); });
    return named_file(store, named);
  }
  // Adapters, variants and other side files are no candidates. But where there is a whole file
  // beside shards of the same name, one of them is stale, and nothing tells which.
  Names candidates;
  std::ranges::copy_if(names, std::back_inserter(candidates), [](const std::string& name) {
    const bool is_stale_shard = !name.starts_with("shard-") && Numbered::of(name);
    return is_model_file(name) && !is_stale_shard;
  });
  const std::string first = standard_model_file(names);
  if (first.find(".safetensors") != std::string::npos)
    return choose_set(safetensors_sets(store, candidates));
  if (first.empty()) return std::nullopt;
  if (const auto sets = safetensors_sets(store, candidates); !sets.empty()) {
    return ambiguity(concat("the folder holds both ", first, " and ", sets.begin()->first,
                            "; pass the path of the one, or move it away for the other"));
  }
  return named_file(store, first);
}

/// Whether the label is that of a variant, such as model.fp16.safetensors, its shards or its index.
bool is_variant(const std::string& label) {
  return (label.starts_with("model.") || label.starts_with("diffusion_pytorch_model.")) &&
         !label.ends_with("model.safetensors") && !label.ends_with("model.safetensors.index.json");
}

/// In a folder without any of transformers' standard names, finds safetensors files that nothing
/// else could be mistaken for.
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
    // These hold the same weights as the safetensors file of their name.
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

}  // namespace

std::optional<Discovery> find_model_weights(Store& store, const Listing& listing) {
  const std::string config = read_model_config(store, listing.others);
  if (auto found = find_standard_model(store, listing.others, config)) return found;
  return find_other_safetensors(store, listing.others, config);
}

Discovery unfinished_save(Store& store, const Listing& listing, std::string message) {
  const Names& names = listing.others;
  if (find_standard_model(store, names, read_model_config(store, names))) {
    message += concat("; for its ", standard_model_file(names), ", pass that file");
  }
  return {.why_none = std::move(message), .code = ErrorCode::Unfinished};
}

Names files_in_index(Store& store, const std::string& name) {
  return about_file(name, store.path_of(name), [&] {
    const std::string text = read_json_index_file(store, name).value_or("");
    require_no_lfs_pointer(text);
    return files_in_json_index(text);
  });
}

Discovery discover_all_safetensors(const Listing& listing) {
  return {.files = ending_in(listing.others, {".safetensors"}),
          .why_none = listing.exists ? "the directory holds no safetensors file" : ""};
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

}  // namespace shardkeep
