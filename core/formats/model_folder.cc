// Tests of file names, and searches in a config's text.
#include "formats/model_folder.h"

#include <algorithm>
#include <charconv>

#include "base/contains.h"
#include "base/error.h"

namespace shardkeep {

std::string standard_model_file(const std::vector<std::string>& names) {
  for (const std::string_view name : kStandardModelFiles) {
    if (contains(names, name)) return std::string(name);
  }
  return "";
}

bool is_model_file(std::string_view name) {
  const auto is_shard = [&](std::string_view start, std::string_view end) {
    if (!name.starts_with(start) || !name.ends_with(end)) return false;
    const std::size_t of = name.find("-of-");
    // transformers puts just the number there, and DCP's writer also the rank and a name.
    return of != std::string::npos &&
           (start == "shard-" || name.find_first_not_of("0123456789", start.size()) == of);
  };
  return contains(kStandardModelFiles, name) || is_shard("model-", ".safetensors") ||
         is_shard("shard-", ".safetensors") || is_shard("pytorch_model-", ".bin");
}

bool is_checkpoint_file(std::string_view name) {
  if (name.starts_with("._")) return false;  // macOS leaves such companions on foreign file systems
  const auto ends = [&](std::string_view suffix) { return name.ends_with(suffix); };
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  constexpr std::array kSuffixes{".safetensors", ".pt", ".pth", ".ckpt", ".pth.tar"};
  constexpr std::array kBinaries{"pytorch_model", "diffusion_pytorch_model",
                                 "adapter_model", "optimizer",
                                 "scheduler",     "training_args"};
  return std::ranges::any_of(kSuffixes, ends) ||
         (ends(".bin") && std::ranges::any_of(kBinaries, starts));
}

std::vector<std::string> ending_in(const std::vector<std::string>& names,
                                   std::initializer_list<std::string_view> suffixes) {
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    return !name.starts_with("._") &&
           std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
  });
  return found;
}

bool is_training_file(std::string_view name) {
  constexpr std::array kStarts{"optimizer", "scheduler", "scaler", "rng_state", "training_args"};
  return std::ranges::any_of(kStarts,
                             [&](std::string_view start) { return name.starts_with(start); });
}

std::vector<std::size_t> config_values(std::string_view config, std::string_view field) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::string quoted = concat('"', field, '"');
  std::vector<std::size_t> starts;
  for (std::size_t at = config.find(quoted); at != std::string::npos;
       at = config.find(quoted, at + 1)) {
    const std::size_t colon = config.find_first_not_of(kSpace, at + quoted.size());
    if (colon == std::string::npos || config[colon] != ':') continue;  // a value, and not a key
    const std::size_t start = config.find_first_not_of(kSpace, colon + 1);
    if (start != std::string::npos) starts.push_back(start);
  }
  return starts;
}

std::vector<std::int64_t> config_numbers(std::string_view config, std::string_view field) {
  std::vector<std::int64_t> numbers;
  for (const std::size_t start : config_values(config, field)) {
    std::int64_t number = 0;
    if (std::from_chars(config.begin() + start, config.end(), number).ec == std::errc{})
      numbers.push_back(number);
  }
  return numbers;
}

bool may_tie_embeddings(std::string_view config) {
  return std::ranges::none_of(config_values(config, "tie_word_embeddings"),
                              [&](std::size_t start) { return config[start] == 'f'; });
}

bool ties_embeddings(std::string_view config) {
  const std::vector<std::size_t> starts = config_values(config, "tie_word_embeddings");
  return !starts.empty() &&
         std::ranges::all_of(starts, [&](std::size_t start) { return config[start] == 't'; });
}

bool names_own_model_code(std::string_view config) {
  return std::ranges::any_of(config_values(config, "auto_map"), [&](std::size_t start) {
    return config.substr(start, config.find('}', start) - start).find("\"AutoModel") !=
           std::string::npos;
  });
}

std::string config_string(std::string_view config, std::string_view field) {
  const std::vector<std::size_t> starts = config_values(config, field);
  if (starts.empty() || config[starts.front()] != '"') return "";
  config.remove_prefix(starts.front() + 1);
  return std::string(config.substr(0, config.find('"')));
}

}  // namespace shardkeep
