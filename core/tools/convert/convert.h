#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"
#include "tools/convert/export_plan.h"
#include "tools/convert/model_trial.h"

namespace shardkeep {

enum class Target : std::uint8_t { HuggingFace, Safetensors, Torch, Shardkeep };

struct ConvertOptions {
  Target target = Target::HuggingFace;
  ExportChoice choice = {};
  /// With it, Safetensors makes a folder too.
  std::optional<std::int64_t> max_shard_bytes = {};
  /// For HuggingFace: the folder with the config and the tokenizer. By default the source, if it
  /// has them.
  Store* companions = nullptr;
  bool overwrites = false;
  /// For HuggingFace. Without it, the export gets only the checks that need no transformers.
  ModelTrial trial = {};
};

/// The path to write to, as a directory and as a name in its parent. One of them is used.
struct Destination {
  Store* directory;
  Store* parent;
  std::string name;
};

struct Conversion {
  /// Names within the destination, or for a single file its own.
  std::vector<std::string> files;
  int tensors = 0;
  std::int64_t bytes = 0;
  std::vector<std::string> warnings;
  /// For HuggingFace: why transformers has not checked the export against its config, or "".
  std::string unchecked_because;
};

Conversion convert(const ToolContext& context, const Stores& parts, const Destination& destination,
                   const ConvertOptions& options);

}  // namespace shardkeep
