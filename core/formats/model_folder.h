// What the files in a model's folder are, by their names, as transformers has it.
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

/// The first of those that is among `names`, or "".
std::string standard_model_file(const std::vector<std::string>& names);

/// Whether it is one of those, or a numbered shard that one of them would name.
bool is_model_file(std::string_view name);

/// Whether its name says that it holds tensors or a training state, in a format that shardkeep
/// reads. A name that ends in .bin has to say more, as datasets have such names too.
bool is_checkpoint_file(std::string_view name);

/// Whether it is one of the files that a Trainer writes beside the model, such as optimizer.pt.
bool is_training_file(std::string_view name);

/// Where each value of this field starts in a config, at any depth. A config is read and edited as
/// text: Python writes Infinity, which is no JSON, and the user's own spacing should stay.
std::vector<std::size_t> config_values(std::string_view config, std::string_view field);
/// The values of this field in a config that are whole numbers.
std::vector<std::int64_t> config_numbers(std::string_view config, std::string_view field);
/// False only if the config says so.
bool may_tie_embeddings(std::string_view config);
/// True only if the config says so. Otherwise the model's own default decides.
bool ties_embeddings(std::string_view config);
/// Whether its auto_map names a model class in the folder's own Python files.
bool names_own_model_code(std::string_view config);
/// The first such value, without quotes; "" if there is none or it is no string.
std::string config_string(std::string_view config, std::string_view field);

}  // namespace shardkeep
