// A model's companions are the files that belong with its weights: its config, tokenizer, processor
// and code.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// One such file, read whole.
struct Companion {
  std::string contents;
  /// The permissions of the file that was read.
  std::optional<int> mode = {};
  /// The permissions of the subfolder that the file lay in.
  std::optional<int> folder_mode = {};
};
/// The files by their names within the model's folder.
using Companions = std::map<std::string, Companion>;

/// Reads only files that transformers is known to use, and the Python files that a config names. A
/// model's folder often holds logs, data and tokens too, and an export is there to be published.
Companions read_companions(Store& folder);

}  // namespace shardkeep
