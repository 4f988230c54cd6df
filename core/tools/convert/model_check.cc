#include "tools/convert/model_check.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/contains.h"
#include "directory/contents.h"
#include "formats/discover.h"
#include "formats/model_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// The name is tested with a dot before it, so that ".bias" also fits the name "bias".
bool ends_in_any(const std::string& name, std::initializer_list<std::string_view> ends) {
  const std::string dotted = "." + name;
  return std::ranges::any_of(ends, [&](std::string_view end) { return dotted.ends_with(end); });
}

/// The name is tested with a dot at each end, so that ".score." also fits its first or last word.
bool has_any(const std::string& name, std::initializer_list<std::string_view> parts) {
  const std::string dotted = concat(".", name, ".");
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return dotted.find(part) != std::string::npos; });
}

/// The name of the first tensor that `test` holds for, or "".
std::string first_name(const Shapes& shapes, const std::function<bool(const std::string&)>& test) {
  for (const auto& [name, shape] : shapes) {
    if (test(name)) return name;
  }
  return "";
}

std::string without_first_word(const std::string& name) {
  const std::size_t dot = name.find('.');
  return dot == std::string::npos ? "" : name.substr(dot + 1);
}

/// The first number in a dotted name, which is that of its layer.
std::optional<std::int64_t> layer_of(const std::string& name) {
  constexpr std::size_t kMostDigits = 9;
  for (std::string rest = name; !rest.empty(); rest = without_first_word(rest)) {
    const std::string word = rest.substr(0, rest.find('.'));
    if (is_number(word) && word.size() <= kMostDigits) return std::stoll(word);
  }
  return std::nullopt;
}

/// The number of layers that a config states for its one stack of them.
std::optional<std::int64_t> stated_layers(const std::string& config) {
  if (!config_values(config, "num_hidden_groups").empty())
    return std::nullopt;  // they share weights
  for (const char* field : {"num_hidden_layers", "n_layer", "n_layers"}) {
    const std::vector<std::int64_t> counts = config_numbers(config, field);
    if (counts.size() == 1) return counts.front();
  }
  return std::nullopt;
}

/// Throws that the export does not fill the model. `key` is the weight at fault, or "".
[[noreturn]] void fail_for_random_weights(const std::string& key, const std::string& finding,
                                          const std::string& way_out) {
  fail({.code = ErrorCode::Mismatch, .key = key}, finding,
       ", so from_pretrained would leave weights random; ", way_out);
}

/// The first word of every name, if they all have the same; otherwise "".
std::string common_first_word(const Shapes& exported) {
  const std::string first = exported.begin()->first.substr(0, exported.begin()->first.find('.'));
  const auto is_below = [&](const auto& one) { return one.first.starts_with(first + "."); };
  return std::ranges::all_of(exported, is_below) ? first : "";
}

/// Throws if a prefix was forgotten. A whole language model has its output layer beside its base
/// model, so its names cannot all lie in one subtree.
void require_model_at_top(const Export& job, const Shapes& exported) {
  const std::string first = common_first_word(exported);
  const bool is_subtree = std::ranges::any_of(job.plan->nodes, [&](const Node& node) {
    return node.parent == 0 && node.key.text == first && is_container(node.kind);
  });
  if (!is_subtree || first_name(exported, is_output_layer).empty()) return;
  fail_for_random_weights(
      first, concat("every name begins with '", first, ".', which the model's do not"),
      concat("strip that by passing ", in_quotes(first), " to ", job.option_names().prefix));
}

/// Throws if some layer of the config has no tensor at all.
void require_all_layers(const Shapes& exported, const std::string& config) {
  std::set<std::int64_t> layers;
  for (const auto& [name, shape] : exported) {
    if (const auto layer = layer_of(name)) layers.insert(*layer);
  }
  const std::int64_t count = stated_layers(config).value_or(0);
  for (std::int64_t layer = 0; layer < count; ++layer) {
    if (layers.contains(layer)) continue;
    fail_for_random_weights(
        /*key=*/"", concat("the config has ", count, " layers, but no tensor is of layer ", layer),
        kPassOwnConfig);
  }
}

/// Throws if a model that generates text has neither an output layer nor a tie for one.
void require_output_layer(const Shapes& exported, const std::string& config) {
  const bool generates = config.find("ForCausalLM\"") != std::string::npos ||
                         config.find("LMHeadModel\"") != std::string::npos;
  const auto is_head = [](const std::string& name) {
    return is_output_layer(name) ||
           has_any(name, {"head.", ".output_layer.", ".score.", ".classifier."});
  };
  if (generates && !may_tie_embeddings(config) && first_name(exported, is_head).empty()) {
    fail_for_random_weights(
        /*key=*/"", "the config does not tie the output layer to the embeddings, and there is none",
        kPassOwnConfig);
  }
}

/// Throws unless the export has every weight of the reference, in its shape. Names must be the
/// reference's exactly, as only transformers knows which ones it renames.
void require_reference_covered(const Export& job, const Shapes& exported, const std::string& config,
                               const Shapes& reference) {
  const bool is_tied = ties_embeddings(config) && !first_name(exported, is_token_embedding).empty();
  Names missing;
  for (const auto& [name, shape] : reference) {
    if (exported.contains(name) || is_obsolete_buffer(name)) continue;
    if (!is_tied || !is_output_layer(name)) missing.push_back(name);
  }
  if (!missing.empty()) {
    fail_for_missing(job, exported, missing, "model",
                     concat(". This goes by the weights in the config's folder, because ",
                            job.result->unchecked_because,
                            "; if they only have other names, pass a folder without them"));
  }
  const std::vector<std::int64_t> vocabularies = config_numbers(config, "vocab_size");
  Names unused;
  for (const auto& [name, shape] : exported) {
    const auto expected = reference.find(name);
    if (expected == reference.end()) {
      if (!is_output_layer(name) && !is_token_embedding(name) && !is_obsolete_buffer(name))
        unused.push_back(name);
      continue;
    }
    Dims resized = expected->second;
    if (!layer_of(name) && !shape.empty() && !resized.empty() && contains(vocabularies, shape[0]))
      resized[0] = shape[0];
    if (shape != resized) fail_for_shape(exported, name, expected->second);
  }
  require_layers_used(job, unused);
}

Names quoted(Names names) {
  std::ranges::transform(names, names.begin(), in_quotes);
  return names;
}

}  // namespace

bool is_output_layer(const std::string& name) {
  return ends_in_any(name, {".lm_head.weight", ".output.weight", ".embed_out.weight",
                            ".proj_out.weight", ".decoder.weight"});
}

bool is_token_embedding(const std::string& name) {
  return ends_in_any(name, {".embed_tokens.weight", ".wte.weight", ".word_embeddings.weight",
                            ".shared.weight", ".embed_in.weight", ".tok_embeddings.weight",
                            ".token_embedding.weight", ".backbone.embeddings.weight"});
}

bool is_obsolete_buffer(const std::string& name) {
  return ends_in_any(name, {".inv_freq", ".position_ids", ".masked_bias", ".attn.bias",
                            ".attention.bias", ".causal_mask", ".num_batches_tracked"});
}

void fail_for_missing(const Export& job, const Shapes& exported, const Names& missing,
                      const std::string& model, const std::string& more) {
  // A tensor whose name ends in a missing one shows what has to be stripped.
  const std::string end = "." + missing.front();
  const std::string wrapped =
      first_name(exported, [&](const std::string& name) { return name.ends_with(end); });
  const std::string start =
      wrapped.substr(0, wrapped.size() - std::min(wrapped.size(), end.size()));
  const ConvertOptionNames& option = job.option_names();
  const std::string way_out = wrapped.empty()
                                  ? concat("check ", option.prefix, ", ", option.exclude, " and ",
                                           option.rename, ", and ", kPassOwnConfig)
                                  : concat("the export has ", in_quotes(wrapped), ", so add ",
                                           in_quotes(start), " to ", option.prefix);
  fail_for_random_weights(missing.front(),
                          concat("the ", model, " of that config has ", short_list(quoted(missing)),
                                 ", which the export lacks"),
                          way_out + more);
}

void fail_for_shape(const Shapes& exported, const std::string& name, const Dims& expected) {
  const auto found = exported.find(name);
  fail({.code = ErrorCode::Mismatch, .key = name}, in_quotes(name), " has ",
       found == exported.end() ? "another shape" : "the shape " + shape_text(found->second),
       ", but in the model of that config it has ", shape_text(expected), "; ", kPassOwnConfig);
}

void require_layers_used(const Export& job, const Names& unused) {
  Names in_layers;
  // The parts of an extra head may be numbered too, as in "value_head.0.weight".
  std::ranges::copy_if(unused, std::back_inserter(in_layers), [](const std::string& name) {
    return layer_of(name) && !name.substr(0, name.find('.')).ends_with("head");
  });
  if (!in_layers.empty()) {
    fail({.code = ErrorCode::Mismatch, .key = in_layers.front()},
         "the model of that config has no place for ", short_list(quoted(in_layers)),
         ", so from_pretrained would drop a part of the layers; pass a folder with the config of "
         "this very model, or check ",
         job.option_names().prefix, " and ", job.option_names().exclude);
  }
  if (!unused.empty()) {
    job.result->warnings.push_back(
        concat("the model of that config has no place for ", short_list(quoted(unused))));
  }
}

Shapes read_reference_shapes(Store& folder) {
  Shapes shapes;
  // A config may well come without weights, or with pointers to ones that were never downloaded.
  succeeds([&] {
    const Listing listing = list_checkpoint(folder);
    const std::string config = read_file(folder, kConfigName, limits::kCompanionBytes).value_or("");
    if (standard_model_file(listing.others).empty() &&
        config_string(config, "transformers_weights").empty())
      return;
    std::vector<TypedHeader> headers;
    for (const std::string& file : discover_in_directory(folder, listing).files) {
      headers.push_back(read_header(folder, file));
    }
    if (headers.empty()) return;
    const Manifest manifest = read_foreign(std::move(headers), 0);
    for (int i = 0; i < std::ssize(manifest.nodes); ++i) {
      const Node& node = manifest.nodes[i];
      if (node.kind == NodeKind::Tensor)
        shapes[dotted_name(manifest.nodes, i)] = manifest.layout_of(node.array).shape;
    }
  });
  PollScope::poll();
  return shapes;
}

void require_real_weights(const Export& job, const Shapes& exported) {
  const auto is_parameter = [](const std::string& name) {
    return ends_in_any(name, {".weight", ".bias"});
  };
  const std::string empty = first_name(exported, [&](const std::string& name) {
    return is_parameter(name) && exported.at(name) == Dims{0};
  });
  if (!empty.empty()) {
    fail({.code = ErrorCode::Unsupported, .key = empty}, in_quotes(empty),
         " is empty, as in the model file of DeepSpeed's ZeRO-3, which keeps the weights ",
         "with the optimizer; gather them with DeepSpeed's zero_to_fp32.py, and convert that");
  }
  const std::vector<Node>& nodes = job.plan->nodes;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (nodes[i].kind != NodeKind::Value || !is_parameter(dotted_name(nodes, i))) continue;
    fail_for_random_weights(
        dotted_name(nodes, i),
        concat(in_quotes(dotted_name(nodes, i)), " is a pickled object, such as one rank's ",
               "shard, and no plain tensor"),
        "save the model with shardkeep or DCP on all ranks, and convert that");
  }
  const std::string wrapped = first_name(exported, [](const std::string& name) {
    return has_any(name, {".base_layer.", "._flat_param."}) ||
           name.starts_with("base_model.model.");
  });
  if (wrapped.empty()) return;
  fail_for_random_weights(
      wrapped, concat(in_quotes(wrapped), " is a name that peft or FSDP has made"),
      "merge an adapter with merge_and_unload() first, and save the model's own state_dict()");
}

void require_whole_model(const Export& job, const Shapes& exported, const std::string& config,
                         const Shapes& reference) {
  const std::string moment = first_name(exported, [](const std::string& name) {
    return has_any(name, {".exp_avg.", ".momentum_buffer.", ".param_groups."});
  });
  if (!moment.empty()) {
    fail_for_random_weights(
        moment,
        concat(in_quotes(moment), " belongs to an optimizer, and the model lies beside that"),
        "take the model with " + job.option_names().prefix);
  }
  if (reference.empty()) require_model_at_top(job, exported);
  require_all_layers(exported, config);
  require_output_layer(exported, config);
  const auto is_quantizers = [](const std::string& name) {
    return has_any(name, {"scale", "qweight", "absmax", "_blocks.", ".SCB.", "_packed."});
  };
  if (!config_string(config, "quant_method").empty() &&
      first_name(exported, is_quantizers).empty()) {
    fail_for_random_weights(/*key=*/"",
                            "the config is that of a quantized model, but no tensor is quantized",
                            "pass a config without quantization_config");
  }
  if (!reference.empty()) require_reference_covered(job, exported, config, reference);
}

}  // namespace shardkeep
