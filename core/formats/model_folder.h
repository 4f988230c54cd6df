// What the names and the config.json in a model's folder mean, as transformers has it. No I/O.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kSafetensorsName = "model.safetensors";
inline constexpr const char* kSafetensorsIndexName = "model.safetensors.index.json";

/// The files that from_pretrained looks for, in its order.
inline constexpr std::array<std::string_view, 4> kStandardModelFiles{
    kSafetensorsName, kSafetensorsIndexName, "pytorch_model.bin", "pytorch_model.bin.index.json"};

/// The first of kStandardModelFiles that is among `names`, or "".
std::string standard_model_file(const std::vector<std::string>& names);

/// Whether the name is in kStandardModelFiles, or is a numbered shard that such an index would
/// name.
bool is_model_file(std::string_view name);

/// Whether the name says that a file holds tensors or a training state, in a format that shardkeep
/// reads. The ending .bin is not enough, as datasets have such names too.
bool is_checkpoint_file(std::string_view name);

/// The names that end in one of the suffixes, but for the "._" files that macOS leaves around.
std::vector<std::string> ending_in(const std::vector<std::string>& names,
                                   std::initializer_list<std::string_view> suffixes);

/// Whether the name is one that a Trainer writes beside the model, such as optimizer.pt.
bool is_training_file(std::string_view name);

/// The offset of each value of this field in a config, at any depth. A config is read and edited as
/// text: Python writes Infinity, which is no JSON, and the user's own spacing should stay.
std::vector<std::size_t> config_values(std::string_view config, std::string_view field);
/// The values of this field in a config that are whole numbers.
std::vector<std::int64_t> config_numbers(std::string_view config, std::string_view field);
/// Whether the input and output embeddings may be tied: false only if the config denies it.
bool may_tie_embeddings(std::string_view config);
/// Whether the config says that they are tied. If it is silent, the model's own default decides.
bool ties_embeddings(std::string_view config);
/// Whether the config's auto_map names a model class in the folder's own Python files.
bool names_own_model_code(std::string_view config);
/// The first value of this field, without quotes; "" if there is none or it is no string.
std::string config_string(std::string_view config, std::string_view field);

}  // namespace shardkeep
