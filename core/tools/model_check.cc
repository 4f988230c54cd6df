#include "tools/model_check.h"

#include <algorithm>
#include <array>
#include <set>

#include "engine/directory.h"
#include "foreign/discover.h"
#include "foreign/model_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

bool ends_in_any(const std::string& name, std::initializer_list<std::string_view> ends) {
  const std::string dotted = "." + name;
  return std::ranges::any_of(ends, [&](std::string_view end) { return dotted.ends_with(end); });
}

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

/// Old files store these, and today's models make them anew or do without.
bool is_optional(const std::string& name) {
  return ends_in_any(name,
                     {".inv_freq", ".position_ids", ".masked_bias", ".attn.bias", ".attention.bias",
                      ".causal_mask", ".num_batches_tracked", ".embed_positions.weight"}) ||
         has_any(name, {".pooler.", ".mtp."});
}

[[noreturn]] void fail_for_random_weights(const std::string& finding, const std::string& way_out) {
  fail(finding, ", so from_pretrained would leave weights random; ", way_out);
}

void require_model_at_top(const Export& job, const Shapes& exported, const Shapes& reference) {
  const std::string moment = first_name(exported, [](const std::string& name) {
    return has_any(name, {".exp_avg.", ".momentum_buffer.", ".param_groups."});
  });
  if (!moment.empty()) {
    fail_for_random_weights(
        concat(in_quotes(moment), " belongs to an optimizer, and the model lies beside that"),
        "take the model with --prefix (in Python, prefix=)");
  }
  // from_pretrained adds or strips the base model's one word, but nothing that all names have.
  const std::string first = exported.begin()->first.substr(0, exported.begin()->first.find('.'));
  const auto is_below_first = [&](const auto& one) { return one.first.starts_with(first + "."); };
  const auto fits_without_it = [&](const auto& one) {
    return find_counterpart(reference, without_first_word(one.first)) != nullptr;
  };
  const auto fits_as_it_is = [&](const auto& one) { return reference.contains(one.first); };
  const bool is_subtree = std::ranges::any_of(job.plan->nodes, [&](const Node& node) {
    return node.parent == 0 && node.key.text == first && is_container(node.kind);
  });
  if (!std::ranges::all_of(exported, is_below_first) ||
      std::ranges::any_of(exported, fits_as_it_is))
    return;
  const bool is_wrapped = reference.empty()
                              ? is_subtree && !first_name(exported, is_output_layer).empty()
                              : std::ranges::any_of(exported, fits_without_it) &&
                                    (is_subtree || (first != "model" && first != "transformer"));
  if (!is_wrapped) return;
  fail_for_random_weights(concat("every name begins with '", first, ".', which the model's do not"),
                          concat("strip that with --prefix ", first, " (in Python, prefix=)"));
}

void require_all_layers(const Shapes& exported, const std::string& config) {
  std::set<std::int64_t> layers;
  for (const auto& [name, shape] : exported) {
    if (const auto layer = layer_of(name)) layers.insert(*layer);
  }
  const std::int64_t count = stated_layers(config).value_or(0);
  for (std::int64_t layer = 0; layer < count && !layers.empty(); ++layer) {
    if (layers.contains(layer)) continue;
    fail_for_random_weights(
        concat("the config has ", count, " layers, but no tensor is of layer ", layer),
        "export the whole model, or pass the config that belongs to it");
  }
}

void require_output_layer(const Shapes& exported, const std::string& config) {
  const bool generates = config.find("ForCausalLM\"") != std::string::npos ||
                         config.find("LMHeadModel\"") != std::string::npos;
  const auto is_head = [](const std::string& name) {
    return is_output_layer(name) ||
           has_any(name, {"head.", ".output_layer.", ".score.", ".classifier."});
  };
  if (generates && !may_tie_embeddings(config) && first_name(exported, is_head).empty()) {
    fail_for_random_weights(
        "the config does not tie the output layer to the embeddings, and there is none",
        "export the whole model, or pass the config that belongs to it");
  }
}

/// The tensors of one side that the other lacks, within numbered layers and outside them.
struct Unmatched {
  Names in_layers;
  std::int64_t elements_in_layers = 0;
  Names outside;

  void add(const std::string& name, const Dims& shape) {
    (layer_of(name) ? in_layers : outside).push_back(in_quotes(name));
    if (layer_of(name)) elements_in_layers += Box::whole(shape).elements();
  }
};

void require_reference_covered(const Shapes& exported, const std::string& config,
                               const Shapes& reference) {
  std::set<const Dims*> covered;
  Unmatched extra;
  for (const auto& [name, shape] : exported) {
    const Dims* expected = find_counterpart(reference, name);
    covered.insert(expected);
    if (expected == nullptr) {
      if (!is_output_layer(name)) extra.add(name, shape);
      continue;
    }
    // A new vocabulary changes the rows, and a new task the head. Some layers are stored
    // transposed.
    const bool may_differ =
        !layer_of(name) || Box::whole(shape).elements() == Box::whole(*expected).elements();
    if (may_differ || is_optional(name)) continue;
    fail(in_quotes(name), " has the shape ", shape_text(shape),
         ", but the model of that config has ", shape_text(*expected),
         "; export the whole model, or pass the config that belongs to it");
  }
  Unmatched lacking;
  const std::optional<std::int64_t> layers = stated_layers(config);
  const bool has_embedding = !first_name(exported, is_token_embedding).empty();
  for (const auto& [name, shape] : reference) {
    const bool is_tied = (is_output_layer(name) || is_token_embedding(name)) && has_embedding &&
                         may_tie_embeddings(config);
    const bool is_unused = layers && layer_of(name) >= layers;
    if (!covered.contains(&shape) && !is_optional(name) && !is_tied && !is_unused)
      lacking.add(name, shape);
  }
  // transformers renames and fuses some layers as it loads them. Their elements are still all
  // there.
  Names missing =
      lacking.elements_in_layers > extra.elements_in_layers ? lacking.in_layers : Names{};
  if (extra.outside.empty())
    missing.insert(missing.end(), lacking.outside.begin(), lacking.outside.end());
  if (missing.empty()) return;
  fail_for_random_weights(
      concat("the model of that config has ", short_list(missing), ", which the export lacks"),
      "check --prefix, --exclude and --rename, or pass a folder with the config of this very "
      "model");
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

const Dims* find_counterpart(const Shapes& reference, const std::string& name) {
  for (const std::string& form :
       {name, without_first_word(name), "model." + name, "transformer." + name}) {
    if (const auto found = reference.find(form); found != reference.end()) return &found->second;
  }
  return nullptr;
}

Shapes read_reference_shapes(Store& folder) {
  Shapes shapes;
  // A config may well come without weights, or with pointers to ones that were never downloaded.
  succeeds([&] {
    const Listing listing = list_checkpoint(folder);
    if (standard_model_file(listing.others).empty()) return;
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
    fail(in_quotes(empty),
         " is empty, as in the model file of DeepSpeed's ZeRO-3, which keeps the weights ",
         "with the optimizer; gather them with DeepSpeed's zero_to_fp32.py, and convert that");
  }
  const std::vector<Node>& nodes = job.plan->nodes;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (nodes[i].kind != NodeKind::Value || !is_parameter(dotted_name(nodes, i))) continue;
    fail_for_random_weights(
        concat(in_quotes(dotted_name(nodes, i)), " is a pickled object, such as one rank's ",
               "shard, and no plain tensor"),
        "save the model with shardkeep or DCP on all ranks, and convert that");
  }
  const std::string wrapped = first_name(exported, [](const std::string& name) {
    return has_any(name, {".base_layer.", "._flat_param."});
  });
  if (wrapped.empty()) return;
  fail_for_random_weights(
      concat(in_quotes(wrapped), " is a name that peft or FSDP has made"),
      "merge an adapter with merge_and_unload() first, and save the model's own state_dict()");
}

void require_whole_model(const Export& job, const Shapes& exported, const std::string& config,
                         const Shapes& reference) {
  require_model_at_top(job, exported, reference);
  require_all_layers(exported, config);
  require_output_layer(exported, config);
  const auto is_quantizers = [](const std::string& name) {
    return has_any(name, {"scale", "qweight", "absmax", "_blocks.", ".SCB.", "_packed."});
  };
  if (!config_string(config, "quant_method").empty() &&
      first_name(exported, is_quantizers).empty()) {
    fail_for_random_weights("the config is that of a quantized model, but no tensor is quantized",
                            "pass a config without quantization_config");
  }
  if (!reference.empty()) require_reference_covered(exported, config, reference);
}

}  // namespace shardkeep
