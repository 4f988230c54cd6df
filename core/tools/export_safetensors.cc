#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/budget.h"
#include "foreign/model_folder.h"
#include "foreign/safetensors.h"
#include "tools/exporters.h"

namespace shardkeep {
namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr const char* kIndexName = "model.safetensors.index.json";

struct Tensor {
  std::string name;
  int array;
};

/// A name that is not stored, and the stored one that it is tied to.
using Aliases = std::map<std::string, std::string>;

std::string dump(const auto& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::vector<Tensor> list_tensors(const Export& job) {
  const std::vector<Node>& nodes = job.plan->nodes;
  std::vector<Tensor> tensors;
  std::set<std::string> taken{"__metadata__"};
  Names values;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (!is_leaf(nodes[i].kind)) continue;
    std::string name = dotted_name(nodes, i);
    if (nodes[i].kind == NodeKind::Value) {
      values.push_back(in_quotes(name));
      continue;
    }
    const DType& dtype = *job.plan->dtypes[nodes[i].array];
    if (safetensors_code(dtype).empty()) {
      fail(in_quotes(name), " is ", dtype.name,
           ", which safetensors lacks; leave it out with --exclude");
    }
    if (!taken.insert(name).second)
      fail("two entries would be named ", in_quotes(name),
           "; leave them out, or choose a format with nesting");
    tensors.push_back({std::move(name), nodes[i].array});
  }
  if (tensors.empty())
    fail(
        "there is no tensor to write; if a whole module was pickled, load it with torch, and save "
        "its state_dict()");
  if (!values.empty())
    job.result->warnings.push_back("safetensors holds only tensors, so it lacks " +
                                   short_list(values));
  return tensors;
}

/// transformers stores a tied weight once, and not under the name of the output layer.
Aliases drop_tied(std::vector<Tensor>& tensors) {
  const auto is_head = [](const std::string& name) {
    return std::ranges::any_of(std::array{".lm_head.weight", ".output.weight", ".embed_out.weight",
                                          ".proj_out.weight", ".decoder.weight"},
                               [&](const char* end) { return ("." + name).ends_with(end); });
  };
  std::map<int, std::string> kept;
  for (const Tensor& tensor : tensors) {
    std::string& name = kept.try_emplace(tensor.array, tensor.name).first->second;
    if (is_head(name) && !is_head(tensor.name)) name = tensor.name;
  }
  Aliases aliases;
  // Which other ties a model makes again cannot be told, and a second copy does no harm.
  std::erase_if(tensors, [&](const Tensor& tensor) {
    const std::string& name = kept[tensor.array];
    return !is_head(name) && is_head(tensor.name) && aliases.emplace(tensor.name, name).second;
  });
  return aliases;
}

void write_file(const Export& job, Output& output, const std::string& name,
                std::vector<Tensor> tensors, const Aliases& aliases) {
  // The widest first, so that every tensor is aligned.
  std::ranges::sort(tensors, {}, [&](const Tensor& one) {
    return std::tuple(-job.plan->dtypes[one.array]->size, one.array, std::string_view(one.name));
  });
  Json header;
  std::set<std::string> names;
  std::vector<Opened::Request> requests;
  std::int64_t end = 0;
  for (const auto& [key, array] : tensors) {
    const DType& dtype = *job.plan->dtypes[array];
    Dims shape = job.shape_of(array);
    if (safetensors_code(dtype) == "F4" && !shape.empty())
      shape.back() *= 2;  // torch counts these in pairs
    const std::int64_t start = std::exchange(end, end + job.bytes_of(array));
    header[key] = {
        {"dtype", safetensors_code(dtype)}, {"shape", shape}, {"data_offsets", {start, end}}};
    requests.push_back({array, &dtype});
    names.insert(key);
  }
  for (const auto& [alias, stored] : aliases) {
    if (names.contains(stored)) header["__metadata__"][alias] = stored;
  }
  header["__metadata__"]["format"] = "pt";
  std::string text = dump(header);
  text.resize(round_up(std::ssize(text), 8), ' ');
  require_short_safetensors_header(std::ssize(text));
  std::string head;
  append_as<std::uint64_t>(head, text.size());
  const auto file = output.create(name, std::ssize(head += text) + end);
  file->append(bytes_of(head));
  job.source->stream(requests, [&](const Slab& slab) { file->append(slab.bytes()); });
  file->close();
  job.result->bytes += std::ssize(head) + end;
}

std::int64_t announce(const Export& job, const std::vector<Tensor>& tensors) {
  std::int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += job.bytes_of(tensor.array);
  job.context->progress->total += bytes;
  job.result->tensors = static_cast<int>(tensors.size());
  return bytes;
}

std::vector<std::vector<Tensor>> cut_into_shards(const Export& job,
                                                 const std::vector<Tensor>& tensors) {
  const std::int64_t limit = job.options->max_shard_bytes.value_or(limits::kHuggingFaceShardBytes);
  std::vector<std::vector<Tensor>> shards;
  std::int64_t used = 0;
  for (const Tensor& tensor : tensors) {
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

/// Whether from_pretrained might take it for the model's weights.
bool is_weights(const std::string& name) {
  const auto is_shard = [&](const char* start, const char* end) {
    return name.starts_with(start) && name.ends_with(end) && name.find("-of-") != std::string::npos;
  };
  return is_shard("model-", ".safetensors") || is_shard("shard-", ".safetensors") ||
         is_shard("pytorch_model-", ".bin") || name == "model.safetensors" || name == kIndexName ||
         name == "pytorch_model.bin" || name == "pytorch_model.bin.index.json";
}

/// The config, the tokenizer and the model's code, by name.
std::map<std::string, std::string> read_companions(const Export& job) {
  Store* folder = job.options->companions;
  const Format format = job.source->manifest().format;
  const bool is_given = folder != nullptr;
  if (!is_given && (format == Format::Safetensors || format == Format::TorchSave))
    folder = &job.source->store();
  if (folder == nullptr) return {};
  Names names;
  succeeds([&] { names = folder->list("").value_or(Names{}); });
  std::map<std::string, std::string> files;
  for (const std::string& name : names) {
    const auto has_suffix = [&](const char* suffix) { return name.ends_with(suffix); };
    if (name.starts_with('.') || name.ends_with(".index.json") ||
        !Listing::of(Names{name}).manifest_ids.empty() ||
        std::ranges::none_of(std::array{".json", ".txt", ".model", ".jinja", ".py", ".tiktoken",
                                        ".spm", ".bpe", ".codes"},
                             has_suffix)) {
      continue;
    }
    auto text = read_file(*folder, name, limits::kCompanionBytes + 1);
    if (text && std::ssize(*text) > limits::kCompanionBytes) {
      job.result->warnings.push_back(
          name + " is too large for a config or a tokenizer, and is not copied");
    } else if (text) {
      files.emplace(name, std::move(*text));
    }
  }
  if (is_given && files.empty()) {
    fail(folder->path_of(""),
         " is no folder with a config or a tokenizer; pass a local folder or a URL that has ",
         kConfigName, ", as `hf download` makes one");
  }
  return is_given || files.contains(kConfigName) ? files : std::map<std::string, std::string>{};
}

/// Where each value of this field starts. A config is edited as text: Python writes Infinity, which
/// is no JSON.
std::vector<std::size_t> values_of(const std::string& field, const std::string& config) {
  std::vector<std::size_t> starts;
  const std::string quoted = '"' + field + '"';
  for (std::size_t at = config.find(quoted); at != std::string::npos;
       at = config.find(quoted, at + 1)) {
    const std::size_t start = config.find_first_not_of(": \t\r\n", at + quoted.size());
    if (start != std::string::npos) starts.push_back(start);
  }
  return starts;
}

/// Makes the config name the new dtype. Returns whether it lets the model tie its embeddings.
bool adapt_config(std::string& text, const DType* dtype) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // transformers would refuse a BOM
  for (const char* field : {"dtype", "torch_dtype"}) {
    std::vector<std::size_t> starts =
        dtype == nullptr ? std::vector<std::size_t>{} : values_of(field, text);
    std::ranges::reverse(starts);
    for (const std::size_t start : starts) {
      const std::size_t end = text.find('"', start + 1);
      if (text[start] == '"' && end != std::string::npos)
        text.replace(start + 1, end - start - 1, dtype->name);
    }
  }
  return std::ranges::none_of(values_of("tie_word_embeddings", text),
                              [&](std::size_t start) { return text[start] == 'f'; });
}

/// The index comes first, so that no old set looks whole while it goes.
Names files_to_replace(Store& directory, const Listing& listing,
                       std::map<std::string, std::string>& companions) {
  if (!listing.manifest_ids.empty() || !listing.dcp_indexes.empty()) {
    fail(directory.path_of(""),
         " holds a checkpoint of another format, which would hide this one; choose another path");
  }
  Names existing;
  for (const std::string& name : listing.others) {
    if (companions.contains(name) &&
        read_file(directory, name, limits::kValueBytes) == companions[name])
      companions.erase(name);
    if (is_weights(name) || companions.contains(name)) existing.push_back(name);
  }
  std::ranges::sort(existing, {}, [](const std::string& name) {
    return std::pair(!name.ends_with(".index.json"), name);
  });
  return existing;
}

}  // namespace

void export_safetensors_file(const Export& job, Output& output, const std::string& name) {
  const std::vector<Tensor> tensors = list_tensors(job);
  announce(job, tensors);
  write_file(job, output, name, tensors, {});
}

void export_safetensors_folder(const Export& job, Store& directory) {
  std::vector<Tensor> tensors = list_tensors(job);
  const Listing listing = list_destination(directory);
  std::map<std::string, std::string> companions;
  Aliases aliases;
  if (job.options->target == Target::HuggingFace) {
    companions = read_companions(job);
    const bool is_copied = companions.contains(kConfigName);
    auto config = is_copied ? companions[kConfigName]
                            : read_file(directory, kConfigName, limits::kValueBytes);
    if (!config)
      job.result->warnings.emplace_back(
          "from_pretrained also needs config.json; pass the model's folder with --config-from");
    if (!config || adapt_config(*config, job.options->choice.dtype)) aliases = drop_tied(tensors);
    if (is_copied) companions[kConfigName] = config.value_or("");
  }
  Output output = job.replacing(directory, files_to_replace(directory, listing, companions));
  Json index{{"metadata", {{"total_size", announce(job, tensors)}}}};
  for (const auto& [name, text] : companions) {
    output.write(name, text);
    job.result->files.push_back(name);
  }
  const auto shards = cut_into_shards(job, tensors);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string& name = job.result->files.emplace_back(shard_name(i, shards.size()));
    write_file(job, output, name, shards[i], aliases);
    for (const Tensor& tensor : shards[i]) index["weight_map"][tensor.name] = name;
  }
  const std::string text = dump(index, 2) + "\n";
  require_within(std::ssize(text), limits::kJsonIndexBytes, "bytes in a JSON index");
  output.write(kIndexName, text);
  job.result->files.emplace_back(kIndexName);
  output.publish();
}

}  // namespace shardkeep
