// Making a model's config say what its exported tensors are.
#pragma once

#include <string>
#include <vector>

#include "tools/model_check.h"

namespace shardkeep {

struct NamedArray {
  std::string name;
  int array = 0;
};

/// Sets the dtype, the size of the vocabulary and the tying of the embeddings where they disagree
/// with `tensors`, and leaves the rest of the text as it is. Returns the fields that it has
/// changed.
std::vector<std::string> make_config_agree(const Export& job,
                                           const std::vector<NamedArray>& tensors,
                                           const Shapes& reference, std::string& config);

}  // namespace shardkeep
