// `shardkeep convert` and shardkeep.convert(): writes a checkpoint of any format in another.
//
// export_plan.h chooses and renames the keys, destination.h decides what may be replaced, and
// exporters.h has a writer for each target. The model_*.h files make sure that an export for
// Hugging Face loads as the model that was saved.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "load/map/layout_map.h"
#include "tools/context.h"
#include "tools/convert/export_plan.h"
#include "tools/convert/model_trial.h"

namespace shardkeep {

/// The formats that can be written. HuggingFace is a folder of safetensors with the model's other
/// files.
enum class Target : std::uint8_t { HuggingFace, Safetensors, Torch, Shardkeep };

/// How the front end spells the options that messages recommend, such as "--prefix" or "prefix=".
struct ConvertOptionNames {
  std::string prefix;
  std::string exclude;
  std::string rename;
  std::string config_from;
  std::string force;
};

struct ConvertOptions {
  Target target = Target::HuggingFace;
  /// Dequantizing comes first, then the layout map, and then `choice`, as in a load.
  bool dequantizes = false;
  LayoutMap layout_map = {};
  ExportChoice choice = {};
  /// The most bytes of tensors in one safetensors file. With it, Safetensors makes a folder too.
  std::optional<std::int64_t> max_shard_bytes = {};
  /// For HuggingFace: the folder with the config and the tokenizer. By default the source, if it
  /// has them.
  Store* companions = nullptr;
  /// Whether an earlier output of convert may be replaced. Nothing else ever is.
  bool overwrites = false;
  /// For HuggingFace. Without it, the export gets only the checks that need no transformers.
  ModelTrial trial = {};
  ConvertOptionNames names = {};
};

/// The path to write to, seen in two ways: as a directory, and as the file `name` in its parent.
/// The target decides which is used.
struct Destination {
  Store* directory;
  Store* parent;
  std::string name;
};

/// What a conversion has written.
struct Conversion {
  /// Names within the destination, or for a single file its own.
  std::vector<std::string> files = {};
  int tensors = 0;
  std::int64_t bytes = 0;
  std::vector<std::string> warnings = {};
  /// For HuggingFace: why transformers has not checked the export against its config, or "".
  std::string unchecked_because = {};
};

/// Streams the source to the destination within the context's memory. After a failure, nothing at
/// the destination looks like the whole new checkpoint.
Conversion convert(const ToolContext& context, const Stores& host_dirs,
                   const Destination& destination, const ConvertOptions& options);

}  // namespace shardkeep
