// Edits a model's config.json so that it agrees with the exported tensors. Each edit leaves the
// rest of the text as it is, and one that returns a bool tells whether it has changed anything.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/model_check.h"

namespace shardkeep {

/// A tensor to export: its new name, and its array in the source.
struct NamedArray {
  std::string name;
  int array = 0;

  static auto fields(auto& self) { return std::tie(self.name, self.array); }
};

Shapes shapes_of(const Export& job, const std::vector<NamedArray>& tensors);

/// Whether two arrays will be written with the same bytes. This may read both whole.
bool have_same_elements(const Export& job, int one, int other);

/// Sets dtype and torch_dtype to the dtype that most of the elements have.
bool set_dtype(const Export& job, const std::vector<NamedArray>& tensors, std::string& config);

/// Sets vocab_size to the rows of embeddings that were resized. `expected` has the shapes that
/// belong to the config as it is, where those are known. Throws if it is not clear which vocab_size
/// is meant.
bool set_vocabulary(const Export& job, const std::vector<NamedArray>& tensors,
                    const Shapes& expected, std::string& config);

/// Removes quantization_config, at every depth.
void remove_quantization(std::string& config);

/// Points transformers_weights, if the config has it, at the export's own index.
bool set_weights_file(std::string& config);

/// Makes this the only class in the model's `architectures`, which the config must have.
void set_architecture(std::string& config, const std::string& architecture);

/// Sets tie_word_embeddings to false, at every depth.
void set_untied(std::string& config);

/// Unties the config if the output layer differs from the embeddings, both known by their names.
/// This serves for a model that transformers cannot try.
bool untie_by_names(const Export& job, const std::vector<NamedArray>& tensors, std::string& config);

/// Warns that the config has to stay tied, although the tensor `name` differs from the one that it
/// is tied to.
void warn_of_kept_tie(const Export& job, const std::string& name);

}  // namespace shardkeep
