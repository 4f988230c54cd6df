#include "tools/convert/export_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/budget.h"
#include "base/contains.h"
#include "formats/format_table.h"
#include "formats/model_folder.h"
#include "tools/convert/destination.h"
#include "tools/convert/model_fit.h"

namespace shardkeep {
namespace {

using Aliases = decltype(SafetensorsFile::aliases);

/// Tells whether a load is known to tie the output layer `head` to the tensor `stored`.
using TieTest = std::function<bool(const std::string& head, const std::string& stored)>;

/// Takes each tied output layer out of `tensors`, since transformers stores such a weight only
/// under its other name. Other ties keep all their names, as a second copy does no harm.
Aliases drop_tied(std::vector<NamedArray>& tensors, const TieTest& is_tied) {
  Aliases aliases;
  for (const NamedArray& head : tensors) {
    if (!is_output_layer(head.name)) continue;
    const auto stored = std::ranges::find_if(tensors, [&](const NamedArray& one) {
      return one.array == head.array && !is_output_layer(one.name) && is_tied(head.name, one.name);
    });
    if (stored != tensors.end()) aliases.emplace(head.name, stored->name);
  }
  std::erase_if(tensors, [&](const NamedArray& tensor) { return aliases.contains(tensor.name); });
  return aliases;
}

/// The model's files other than its weights, and the shapes of the weights that they were published
/// with.
struct Model {
  Companions companions;
  Shapes reference;
};

/// The files of the first source, from the last backwards, that is a model's folder.
std::optional<Model> model_of_sources(const Export& job) {
  for (OpenedCheckpoint* opened : std::views::reverse(job.sources)) {
    if (!traits_of(opened->manifest().format).is_model_weights) continue;
    Store& source = *opened->store().host_dirs().front();
    Companions companions = read_companions(source);
    if (companions.contains(kConfigName))
      return Model{.companions = std::move(companions), .reference = read_reference_shapes(source)};
  }
  return std::nullopt;
}

/// Takes the model's files from the folder that the caller has named; or else from a source that is
/// a model's folder; or else from an earlier conversion at the destination.
Model find_model(const Export& job, Store& directory, const EarlierFolder& earlier) {
  Store* given = job.options->companions;
  if (given != nullptr) {
    Model model{.companions = read_companions(*given), .reference = read_reference_shapes(*given)};
    if (!model.companions.empty()) return model;
    fail({.code = ErrorCode::Usage, .path = given->path_of("")}, given->path_of(""),
         " is no folder with a config or a tokenizer; pass a local folder or a URL that has ",
         kConfigName, ", as `hf download` makes one");
  }
  if (auto model = model_of_sources(job)) return *std::move(model);
  Model model;
  for (const auto& [name, entry] : earlier.files) {
    if (name == job.index_name() || (job.plan->record && job.plan->record->files.contains(name)))
      continue;
    model.companions[name] = {
        .contents = read_file(directory, name, limits::kCompanionBytes).value_or(""),
        .mode = directory.mode(name)};
  }
  return model;
}

/// Adds the recorded files that the model lacks. Returns whether the config is the recorded one.
///
/// A conversion leaves out those that somebody has put at the destination, as that is how a user
/// chooses them. An export of a live model writes its own.
bool add_recorded_files(const Export& job, Store& directory, const EarlierFolder& earlier,
                        Model& model) {
  if (!job.plan->record) return false;
  if (job.is_adapter()) model.companions.erase(kConfigName);
  bool has_config = job.is_adapter();
  for (const auto& [name, contents] : job.plan->record->files) {
    if (!job.sources.empty() && !earlier.files.contains(name) && open_if_present(directory, name))
      continue;
    const bool is_added = model.companions.emplace(name, Companion{.contents = contents}).second;
    has_config = has_config || (is_added && name == kConfigName);
  }
  return has_config;
}

/// Checks the tensors against the config, and edits it to agree with them: by a trial with
/// transformers if possible, and otherwise by the tensors' names. Adds the fields that it changes
/// to `changed`, and returns the ties of the final config.
TieTest make_config_agree(const Export& job, const std::vector<NamedArray>& tensors,
                          const Shapes& reference, std::string& config,
                          std::vector<std::string>& changed) {
  if (config.starts_with("\xEF\xBB\xBF")) config.erase(0, 3);  // transformers would refuse a BOM
  if (set_dtype(job, tensors, config)) changed.emplace_back("dtype");
  if (set_weights_file(config)) changed.emplace_back("transformers_weights");
  if (auto fit = fit_model(job, tensors, reference, config, changed)) {
    return [ties = std::move(fit->ties)](const std::string& head, const std::string& stored) {
      return contains(ties, std::pair(head, stored));
    };
  }
  if (set_vocabulary(job, tensors, reference, config)) changed.emplace_back("vocab_size");
  if (untie_by_names(job, tensors, config)) changed.emplace_back("tie_word_embeddings");
  require_whole_model(job, shapes_of(job, tensors), config, reference);
  return
      [is_tied = ties_embeddings(config)](const std::string& /*head*/, const std::string& stored) {
        return is_tied && is_token_embedding(stored);
      };
}

/// Makes the config that the export will have agree with the tensors, and takes a tied output layer
/// out of `tensors`.
Aliases prepare_config(const Export& job, Store& directory, std::vector<NamedArray>& tensors,
                       Model& model) {
  require_real_weights(job, shapes_of(job, tensors));
  const auto copied = model.companions.find(kConfigName);
  std::optional<std::string> config =
      copied == model.companions.end() ? read_file(directory, kConfigName, limits::kCompanionBytes)
                                       : copied->second.contents;
  if (!config) {
    job.result->warnings.emplace_back(
        "from_pretrained also needs config.json; pass the model's folder with " +
        job.option_names().config_from);
    return {};
  }
  std::vector<std::string> changed;
  const TieTest is_tied = make_config_agree(job, tensors, model.reference, *config, changed);
  if (copied != model.companions.end()) {
    copied->second.contents = *config;
  } else if (!changed.empty()) {
    fail({.code = ErrorCode::Mismatch, .path = directory.path_of(kConfigName)},
         directory.path_of(kConfigName), " disagrees with the tensors in ", short_list(changed),
         ", and convert does not change a file that it did not write; correct it, or move it to ",
         "another folder and pass that with ", job.option_names().config_from);
  }
  return drop_tied(tensors, is_tied);
}

/// Takes out of `companions` those that the destination has already, and throws if another's file
/// is in the way. Returns what the new index records as convert's, which leaves out the files that
/// somebody else had put there.
FileRecord skip_present(const Export& job, Store& directory, const EarlierFolder& earlier,
                        Companions& companions) {
  FileRecord record;
  for (auto one = companions.begin(); one != companions.end();) {
    const auto& [name, companion] = *one;
    job.result->files.push_back(name);
    const auto present = read_file(directory, name, limits::kCompanionBytes + 1);
    const bool is_ours =
        earlier.files.contains(name) || (!present && !leads_through_link(directory, name));
    if (!is_ours && present != companion.contents) fail_to_replace(directory.path_of(name));
    if (is_ours) record[name] = record_entry(companion.contents);
    one = present == companion.contents ? companions.erase(one) : std::next(one);
  }
  return record;
}

/// The files of the earlier output to delete, in order. The index goes first, so that the old set
/// never looks whole while it is being deleted.
std::vector<std::string> list_obsolete(const EarlierFolder& earlier, const FileRecord& record,
                                       const std::string& index) {
  std::vector<std::string> names;
  if (earlier.files.contains(index)) names.emplace_back(index);
  for (const auto& [name, entry] : earlier.files) {
    const bool stays = record.contains(name) && record.at(name) == entry;
    if (!stays && name != index) names.push_back(name);
  }
  names.insert(names.end(), earlier.weights.begin(), earlier.weights.end());
  return names;
}

/// Puts back each output layer that the record has left out, as another config may not tie it.
void restore_tied_heads(FolderContents& contents) {
  std::erase_if(contents.aliases, [&](const auto& alias) {
    const auto stored = std::ranges::find(contents.tensors, alias.second, &NamedArray::name);
    if (!is_output_layer(alias.first) || stored == contents.tensors.end()) return false;
    contents.tensors.push_back({.name = alias.first, .array = stored->array});
    return true;
  });
}

/// Finds the model's other files, and makes its config agree with the tensors.
void add_model(const Export& job, Store& directory, const EarlierFolder& earlier,
               FolderContents& contents) {
  Model model = find_model(job, directory, earlier);
  const bool has_recorded_config = add_recorded_files(job, directory, earlier, model);
  // The weights that a config came with say nothing of tensors that a map has changed.
  if (job.options->dequantizes || job.options->layout_map) model.reference.clear();
  const auto config = model.companions.find(kConfigName);
  if (config != model.companions.end() && job.options->dequantizes)
    remove_quantization(config->second.contents);
  if (!job.is_adapter() && (!has_recorded_config || !job.plan->is_as_recorded)) {
    restore_tied_heads(contents);
    contents.aliases.merge(prepare_config(job, directory, contents.tensors, model));
  } else if (config != model.companions.end() && job.options->choice.dtype != nullptr) {
    set_dtype(job, contents.tensors, config->second.contents);
  }
  contents.companions = std::move(model.companions);
}

}  // namespace

FolderContents prepare_folder(const Export& job, Store& directory) {
  FolderContents contents;
  contents.tensors = list_tensors(job);
  contents.aliases = job.plan->aliases;
  const EarlierFolder earlier = check_folder_destination(job, directory);
  if (job.options->target == Target::HuggingFace) add_model(job, directory, earlier, contents);
  contents.record = skip_present(job, directory, earlier, contents.companions);
  contents.obsolete = list_obsolete(earlier, contents.record, job.index_name());
  contents.mode =
      mode_for_tensors(job, directory, earlier.weights.empty() ? "" : earlier.weights.front());
  return contents;
}

std::vector<std::vector<NamedArray>> cut_into_shards(const Export& job,
                                                     const std::vector<NamedArray>& tensors) {
  if (job.is_adapter()) return {tensors};  // peft reads just one file
  const std::int64_t limit = job.options->max_shard_bytes.value_or(limits::kHuggingFaceShardBytes);
  std::vector<std::vector<NamedArray>> shards;
  std::int64_t used = 0;
  for (const NamedArray& tensor : tensors) {
    if (shards.empty() || job.bytes_of(tensor.array) > limit - used) {
      shards.emplace_back();
      used = 0;
    }
    used += job.bytes_of(tensor.array);
    shards.back().push_back(tensor);
  }
  return shards;
}

std::string shard_name(const Export& job, std::size_t number, std::size_t count) {
  const auto padded = [](std::size_t n) {
    return std::string(5 - std::min<std::size_t>(concat(n).size(), 5), '0') + concat(n);
  };
  return count == 1 ? job.weights_name()
                    : concat("model-", padded(number + 1), "-of-", padded(count), ".safetensors");
}

void write_companions(Output& output, const FolderContents& contents) {
  for (const auto& [name, companion] : contents.companions) {
    const FileMode mode{.exact = companion.mode,
                        .source = companion.mode.value_or(FileMode::kOpenToAll),
                        .folder = companion.folder_mode};
    output.write(name, companion.contents, mode);
  }
}

void write_index(const Export& job, Output& output,
                 const std::vector<std::vector<NamedArray>>& shards, const FileRecord& record) {
  nlohmann::json index{
      {"metadata",
       {{kStampKey, blank_stamp()}, {kFolderKindKey, folder_kind(job)}, {kRecordKey, record}}}};
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shard_name(job, i, shards.size());
    for (const NamedArray& tensor : shards[i]) {
      index["weight_map"][tensor.name] = name;
      bytes += job.bytes_of(tensor.array);
    }
  }
  index["metadata"]["total_size"] = bytes;
  std::string text = index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  require_within(std::ssize(text), limits::kJsonIndexBytes, "bytes in a JSON index");
  fill_stamp(text, record_entry(text));
  output.write(job.result->files.emplace_back(job.index_name()), text);
}

void export_safetensors_folder(const Export& job, Store& directory) {
  FolderContents contents = prepare_folder(job, directory);
  const auto shards = cut_into_shards(job, contents.tensors);
  announce_tensors(job, contents.tensors);

  Output output = job.output(directory, contents.obsolete, contents.mode);
  write_companions(output, contents);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string& name = job.result->files.emplace_back(shard_name(job, i, shards.size()));
    contents.record[name] = write_safetensors(
        job, output, {.name = name, .tensors = shards[i], .aliases = contents.aliases});
  }
  write_index(job, output, shards, contents.record);
  output.publish();
}

}  // namespace shardkeep
