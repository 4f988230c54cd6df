#include "tools/convert/companions.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/contains.h"
#include "base/error.h"
#include "base/limits.h"
#include "directory/contents.h"
#include "formats/file_kind.h"
#include "formats/model_folder.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr auto kKnownNames = std::to_array<std::string_view>({
    // Models and processors.
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "chat_template.jinja",
    "chat_template.json",
    // Tokenizers.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "dict.txt",
    "bpe.codes",
    "normalizer.json",
    "emoji.json",
    "entity_vocab.json",
    "target_vocab.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "byte_maps.json",
    "word_shape.json",
    "word_pronunciation.json",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "prophetnet.tokenizer",
    // sentence-transformers.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
});

/// A processor or a tokenizer that has several tokenizers gives each further one a folder.
constexpr auto kTokenizerFolders = std::to_array<std::string_view>({
    "alignment_tokenizer",
    "bpe_tokenizer",
    "char_tokenizer",
    "decoder_tokenizer",
    "generator_tokenizer",
    "instruct_tokenizer",
    "protein_tokenizer",
    "qformer_tokenizer",
    "question_encoder_tokenizer",
    "wp_tokenizer",
});

/// Mistral's names, such as tokenizer.model.v3 and tokenizer.model.v7m1.
bool is_versioned_tokenizer(const std::string& name) {
  constexpr std::string_view kStart = "tokenizer.model.v";
  return name.starts_with(kStart) && name.size() > kStart.size() &&
         name.find_first_not_of("0123456789m", kStart.size()) == std::string::npos;
}

bool is_known_file(const std::string& name) {
  return contains(kKnownNames, name) || name.ends_with(".tiktoken") || is_versioned_tokenizer(name);
}

constexpr std::string_view kIdentifier =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

std::string_view leading_identifier(std::string_view text) {
  return text.substr(0, text.find_first_not_of(kIdentifier));
}

/// Collects the files with known names, and then those that they refer to.
class CompanionReader {
 public:
  explicit CompanionReader(Store& folder) : folder_(&folder), top_(names_in("")) {}

  Companions run() {
    for (const std::string& name : top_) {
      if (is_known_file(name)) add(name);
      if (name == "additional_chat_templates") {
        add_folder(name, [](const std::string& file) { return file.ends_with(".jinja"); });
      }
      if (contains(kTokenizerFolders, name)) add_folder(name, is_known_file);
    }
    if (const auto modules = found_.find("modules.json"); modules != found_.end()) {
      add_modules(modules->second.contents);
    }
    for (const auto& [name, file] : Companions(found_)) {
      if (name.ends_with("config.json")) add_code_named_in(file.contents);
    }
    return std::move(found_);
  }

 private:
  /// The names in a directory of the folder, without the hidden ones.
  Names names_in(const std::string& directory) {
    Subdirectory inner(*folder_, directory);
    Names names = list_if_directory(inner).others;
    std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
    return names;
  }

  /// Reads a file. Returns false if it is missing, or has been read already.
  bool add(const std::string& name) {
    if (found_.contains(name)) return false;
    auto contents = read_file(*folder_, name, limits::kCompanionBytes + 1);
    if (!contents) return false;
    if (std::ssize(*contents) > limits::kCompanionBytes) {
      fail({.code = ErrorCode::Unsupported, .path = folder_->path_of(name)}, folder_->path_of(name),
           " is too large for a config or a tokenizer; pass a folder without it");
    }
    about_file(folder_->path_of(name), [&] { require_no_lfs_pointer(*contents); });
    found_.emplace(name, Companion{.contents = std::move(*contents), .mode = folder_->mode(name)});
    return true;
  }

  void add_folder(const std::string& directory,
                  const std::function<bool(const std::string&)>& is_wanted) {
    for (const std::string& name : names_in(directory)) {
      const std::string path = concat(directory, "/", name);
      if (is_wanted(name) && add(path)) found_.at(path).folder_mode = folder_->mode(directory);
    }
  }

  /// Adds the pooling and dense layers that the modules.json of a sentence-transformers model
  /// names, with their small weights.
  void add_modules(std::string_view modules) {
    for (const std::size_t start : config_values(modules, "path")) {
      const std::string_view rest = modules.substr(start + 1);
      const std::string directory(rest.substr(0, rest.find('"')));
      if (!contains(top_, directory)) continue;
      add_folder(directory, [](const std::string& name) {
        return is_known_file(name) || name == kSafetensorsName || name == "pytorch_model.bin";
      });
    }
  }

  /// Adds the Python modules in a config's auto_map, which has entries such as "AutoModel":
  /// "modeling_x.XModel".
  void add_code_named_in(std::string_view config) {
    for (const std::size_t start : config_values(config, "auto_map")) {
      const std::string_view entries = config.substr(start, config.find('}', start) - start);
      for (std::size_t at = entries.find('"'); at != std::string::npos;
           at = entries.find('"', at + 1)) {
        const std::string_view module = leading_identifier(entries.substr(at + 1));
        if (entries.substr(at + 1 + module.size()).starts_with('.')) add_python_module(module);
      }
    }
  }

  /// Adds a module and all that it imports from its own folder, as transformers finds those
  /// imports.
  void add_python_module(std::string_view module) {
    const std::string name = concat(module, ".py");
    if (!contains(top_, name) || !add(name)) return;
    std::istringstream lines(found_.at(name).contents);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      std::string keyword;
      std::string word;
      if (!(words >> keyword >> word) || keyword != "from" || !word.starts_with('.')) continue;
      if (word != ".") {
        add_python_module(leading_identifier(std::string_view(word).substr(1)));
        continue;
      }
      while (words >> word) add_python_module(leading_identifier(word));  // from . import a, b
    }
  }

  Store* folder_;
  /// The names directly in the folder.
  Names top_;
  Companions found_;
};

}  // namespace

Companions read_companions(Store& folder) { return CompanionReader(folder).run(); }

}  // namespace shardkeep
