// Writes a folder of safetensors files with their index, and for Hugging Face the model's other
// files. As in Hugging Face's terms, a "shard" here is one of those files.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/budget.h"
#include "base/contains.h"
#include "formats/format_table.h"
#include "formats/model_folder.h"
#include "tools/convert/companions.h"
#include "tools/convert/destination.h"
#include "tools/convert/export_safetensors.h"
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

/// Groups the tensors into files, in their order. A tensor above the limit gets a file of its own.
std::vector<std::vector<NamedArray>> cut_into_shards(const Export& job,
                                                     const std::vector<NamedArray>& tensors) {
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

std::string shard_name(std::size_t number, std::size_t count) {
  const auto padded = [](std::size_t n) {
    return std::string(5 - std::min<std::size_t>(concat(n).size(), 5), '0') + concat(n);
  };
  return count == 1 ? "model.safetensors"
                    : concat("model-", padded(number + 1), "-of-", padded(count), ".safetensors");
}

/// The text of model.safetensors.index.json, with its stamp and the record of the other files.
std::string index_text(const Export& job, const std::vector<std::vector<NamedArray>>& shards,
                       std::int64_t bytes, const FileRecord& record) {
  nlohmann::json index{{"metadata",
                        {{"total_size", bytes},
                         {kStampKey, blank_stamp()},
                         {kFolderKindKey, folder_kind(job)},
                         {kRecordKey, record}}}};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const NamedArray& tensor : shards[i])
      index["weight_map"][tensor.name] = shard_name(i, shards.size());
  }
  std::string text = index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  require_within(std::ssize(text), limits::kJsonIndexBytes, "bytes in a JSON index");
  fill_stamp(text, record_entry(text));
  return text;
}

/// The model's files other than its weights, and the shapes of the weights that they were published
/// with.
struct Model {
  Companions companions;
  Shapes reference;
};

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
  if (traits_of(job.source->manifest().format).is_model_weights) {
    Store& source = *job.source->store().host_dirs().front();
    Companions companions = read_companions(source);
    if (companions.contains(kConfigName))
      return {.companions = std::move(companions), .reference = read_reference_shapes(source)};
  }
  Model model;
  for (const auto& [name, entry] : earlier.files) {
    if (name == kSafetensorsIndexName) continue;
    model.companions[name] = {
        .contents = read_file(directory, name, limits::kCompanionBytes).value_or(""),
        .mode = directory.mode(name)};
  }
  return model;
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
std::vector<std::string> list_obsolete(const EarlierFolder& earlier, const FileRecord& record) {
  std::vector<std::string> names;
  if (earlier.files.contains(kSafetensorsIndexName)) names.emplace_back(kSafetensorsIndexName);
  for (const auto& [name, entry] : earlier.files) {
    const bool stays = record.contains(name) && record.at(name) == entry;
    if (!stays && name != kSafetensorsIndexName) names.push_back(name);
  }
  names.insert(names.end(), earlier.weights.begin(), earlier.weights.end());
  return names;
}

}  // namespace

void export_safetensors_folder(const Export& job, Store& directory) {
  std::vector<NamedArray> tensors = list_tensors(job);
  EarlierFolder earlier = check_folder_destination(job, directory);
  Model model;
  Aliases aliases;
  if (job.options->target == Target::HuggingFace) {
    model = find_model(job, directory, earlier);
    aliases = prepare_config(job, directory, tensors, model);
  }
  FileRecord record = skip_present(job, directory, earlier, model.companions);
  const auto shards = cut_into_shards(job, tensors);
  const std::int64_t bytes = announce_tensors(job, tensors);

  Output output = job.output(
      directory, list_obsolete(earlier, record),
      mode_for_tensors(job, directory, earlier.weights.empty() ? "" : earlier.weights.front()));
  for (const auto& [name, companion] : model.companions) {
    const FileMode mode{.exact = companion.mode,
                        .source = companion.mode.value_or(FileMode{}.source),
                        .folder = companion.folder_mode};
    output.write(name, companion.contents, mode);
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string& name = job.result->files.emplace_back(shard_name(i, shards.size()));
    record[name] =
        write_safetensors(job, output, {.name = name, .tensors = shards[i], .aliases = aliases});
  }
  output.write(job.result->files.emplace_back(kSafetensorsIndexName),
               index_text(job, shards, bytes, record));
  output.publish();
}

}  // namespace shardkeep
