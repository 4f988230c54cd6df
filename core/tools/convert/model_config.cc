#include "tools/convert/model_config.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>

#include "base/contains.h"
#include "base/fingerprint.h"
#include "formats/model_folder.h"

namespace shardkeep {
namespace {

using Tensors = std::vector<NamedArray>;

/// Gives `field` the value `to` wherever `is_wrong` holds for the one that it has. Both are JSON.
bool replace_values(std::string& config, const char* field, const std::string& to,
                    const std::function<bool(std::string_view)>& is_wrong) {
  bool has_changed = false;
  const std::vector<std::size_t> starts = config_values(config, field);
  for (const std::size_t start : std::views::reverse(starts)) {
    const std::size_t end = config[start] == '"' ? config.find('"', start + 1) + 1
                                                 : config.find_first_of(",} \t\r\n", start);
    const std::size_t length = end - start;
    const std::string value = config.substr(start, length);
    if (value == to || !is_wrong(value)) continue;
    config.replace(start, length, to);
    has_changed = true;
  }
  return has_changed;
}

/// Where the JSON object that begins at `start` ends, or npos if none does.
std::size_t end_of_object(const std::string& config, std::size_t start) {
  int depth = 0;
  bool is_in_string = false;
  for (std::size_t at = start; at < config.size() && config[start] == '{'; ++at) {
    if (config[at] == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      if (config[at] == '\\') ++at;
    } else if (config[at] == '{') {
      ++depth;
    } else if (config[at] == '}' && --depth == 0) {
      return at + 1;
    }
  }
  return std::string::npos;
}

/// The dtype with the most elements, among those that a model can compute in. Null if there is
/// none.
const DType* main_dtype(const Export& job, const Tensors& tensors) {
  std::map<std::string_view, std::int64_t> elements;
  for (const auto& [name, array] : tensors) {
    const DType& dtype = *job.plan->dtypes[array];
    // A quantized model's config names the dtype of its activations, and not that of its scales.
    if (dtype.kind == DType::Kind::Float && dtype.size > 1 &&
        name.find("scale") == std::string::npos) {
      elements[dtype.name] += Box::whole(job.shape_of(array)).elements();
    }
  }
  const auto most =
      std::ranges::max_element(elements, {}, [](const auto& one) { return one.second; });
  return most == elements.end() ? nullptr : find_dtype(most->first);
}

}  // namespace

Shapes shapes_of(const Export& job, const Tensors& tensors) {
  Shapes shapes;
  for (const auto& [name, array] : tensors) shapes[name] = job.shape_of(array);
  return shapes;
}

bool set_dtype(const Export& job, const Tensors& tensors, std::string& config) {
  const DType* dtype = main_dtype(job, tensors);
  if (dtype == nullptr) return false;
  const auto is_name = [](std::string_view value) { return value.starts_with('"'); };
  const std::string name = concat('"', dtype->name, '"');
  const bool has_changed = replace_values(config, "dtype", name, is_name);
  return replace_values(config, "torch_dtype", name, is_name) || has_changed;
}

void remove_quantization(std::string& config) {
  constexpr const char* kField = "quantization_config";
  constexpr const char* kSpace = " \t\r\n";
  const std::vector<std::size_t> starts = config_values(config, kField);
  for (const std::size_t start : std::views::reverse(starts)) {
    std::size_t end = end_of_object(config, start);
    if (end == std::string::npos) continue;
    // The member goes with the comma before it, or if it is the first, with that after it.
    std::size_t begin = config.find_last_not_of(kSpace, config.rfind(kField, start) - 2);
    if (begin == std::string::npos) continue;
    if (config[begin] != ',') {
      ++begin;
      const std::size_t next = config.find_first_not_of(kSpace, end);
      if (next != std::string::npos && config[next] == ',') end = next + 1;
    }
    config.erase(begin, end - begin);
  }
}

bool set_vocabulary(const Export& job, const Tensors& tensors, const Shapes& expected,
                    std::string& config) {
  const std::vector<std::int64_t> stated = config_numbers(config, "vocab_size");
  std::set<std::int64_t> rows;
  std::set<std::pair<std::int64_t, std::int64_t>> resized;  // from the expected rows to these
  bool is_known = false;
  const bool has_embedding = std::ranges::any_of(tensors, is_token_embedding, &NamedArray::name);
  for (const auto& [name, array] : tensors) {
    const Dims& shape = job.shape_of(array);
    const bool has_vocabulary = is_token_embedding(name) || name.ends_with("lm_head.weight");
    if (!has_embedding || !has_vocabulary || shape.size() != 2) continue;
    rows.insert(shape.front());
    const auto before = expected.find(name);
    if (before == expected.end()) continue;
    is_known = true;
    if (before->second.size() == 2 && before->second.front() != shape.front())
      resized.emplace(before->second.front(), shape.front());
  }
  // Some models have a few rows more than their config states, but not in all of these tensors.
  const auto is_stated = [&](std::int64_t count) { return contains(stated, count); };
  if (stated.empty() || rows.empty() ||
      (is_known ? resized.empty() : std::ranges::any_of(rows, is_stated)))
    return false;
  const std::int64_t from = resized.empty() ? stated.front() : resized.begin()->first;
  const std::int64_t to = resized.empty() ? *rows.begin() : resized.begin()->second;
  if (resized.size() == 1 && is_stated(to) && !is_stated(from)) return false;  // right already
  const bool is_plain =
      resized.empty() ? rows.size() == 1 && std::ranges::count(stated, from) == std::ssize(stated)
                      : resized.size() == 1 && is_stated(from);
  if (!is_plain) {
    fail(ErrorCode::Mismatch, "the embeddings have ", to,
         " rows, which no vocab_size in the config says, and it is not ",
         "clear which should; pass a folder with the config of this very model, as its "
         "config.save_pretrained writes it");
  }
  return replace_values(config, "vocab_size", std::to_string(to),
                        [&](std::string_view value) { return value == std::to_string(from); });
}

bool have_same_elements(const Export& job, int one, int other) {
  if (one == other) return true;
  if (job.shape_of(one) != job.shape_of(other) || job.plan->dtypes[one] != job.plan->dtypes[other])
    return false;
  std::array<std::vector<Fingerprint>, 2> slabs;
  job.context->progress->total += 2 * job.bytes_of(one);
  job.source().stream(
      {{.array = one, .dtype = job.plan->dtypes[one]},
       {.array = other, .dtype = job.plan->dtypes[other]}},
      [&](const Slab& slab) { slabs.at(slab.request).push_back(Fingerprint::of(slab.bytes())); });
  return slabs.front() == slabs.back();
}

bool set_weights_file(std::string& config) {
  return replace_values(config, "transformers_weights", concat('"', kSafetensorsIndexName, '"'),
                        [](std::string_view value) { return value.starts_with('"'); });
}

void set_architecture(std::string& config, const std::string& architecture) {
  // The model's own list is the one that is nested least.
  const auto depth = [&](std::size_t start) {
    const std::string_view before = std::string_view(config).substr(0, start);
    return std::ranges::count(before, '{') - std::ranges::count(before, '}');
  };
  const std::size_t start = std::ranges::min(config_values(config, "architectures"), {}, depth);
  config.replace(start, config.find(']', start) - start, concat("[\"", architecture, '"'));
}

void set_untied(std::string& config) {
  if (config_values(config, "tie_word_embeddings").empty()) {
    const std::size_t first = config.find('"');
    if (first != std::string::npos) config.insert(first, "\"tie_word_embeddings\": false,\n  ");
  }
  replace_values(config, "tie_word_embeddings", "false", [](auto /*value*/) { return true; });
}

void warn_of_kept_tie(const Export& job, const std::string& name) {
  job.result->warnings.push_back(
      concat(in_quotes(name), " differs from the weight that the config ties it to, and untying ",
             "would change the model; both are stored, and transformers 5 keeps them apart"));
}

bool untie_by_names(const Export& job, const Tensors& tensors, std::string& config) {
  const auto head = std::ranges::find_if(tensors, [](const NamedArray& one) {
    return one.name.ends_with("lm_head.weight") || one.name.ends_with("embed_out.weight") ||
           one.name.ends_with("predictions.decoder.weight") ||
           one.name.ends_with("lm_head.decoder.weight");
  });
  if (head == tensors.end() || !may_tie_embeddings(config)) return false;
  bool has_embedding = false;
  for (const auto& [name, array] : tensors) {
    if (!is_token_embedding(name)) continue;
    if (have_same_elements(job, head->array, array)) return false;
    has_embedding = true;
  }
  if (!has_embedding) return false;
  // In T5 and similar models the flag also scales the logits, so it must stay.
  if (std::ranges::any_of(config_values(config, "is_encoder_decoder"),
                          [&](std::size_t start) { return config[start] == 't'; })) {
    warn_of_kept_tie(job, head->name);
    return false;
  }
  // A config that is silent may be untied already, by its model's default.
  const bool was_tied = ties_embeddings(config);
  set_untied(config);
  return was_tied;
}

}  // namespace shardkeep
