// Making a model's config say what its exported tensors are. Each edit leaves the rest of the text
// as it is, and one that returns a bool tells whether it has changed anything.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/model_check.h"

namespace shardkeep {

struct NamedArray {
  std::string name;
  int array = 0;
};

Shapes shapes_of(const Export& job, const std::vector<NamedArray>& tensors);

/// Compares two arrays as they will be written.
bool have_same_elements(const Export& job, int one, int other);

bool set_dtype(const Export& job, const std::vector<NamedArray>& tensors, std::string& config);

/// `expected` has the shapes that belong to the config as it is, where those are known.
bool set_vocabulary(const Export& job, const std::vector<NamedArray>& tensors,
                    const Shapes& expected, std::string& config);

/// Points transformers_weights, if the config has it, at the export's own index.
bool set_weights_file(std::string& config);

void set_architecture(std::string& config, const std::string& architecture);

/// Sets tie_word_embeddings to false, at every depth.
void set_untied(std::string& config);

/// For a model that transformers cannot try: unties the config if the output layer differs from the
/// embeddings, both known by their names.
bool untie_by_names(const Export& job, const std::vector<NamedArray>& tensors, std::string& config);

/// For a config that has to stay tied, although the tensor `name` differs from its twin.
void warn_of_kept_tie(const Export& job, const std::string& name);

}  // namespace shardkeep
