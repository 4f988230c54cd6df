// `shardkeep inspect`: lists the keys of a checkpoint, with their shapes, shards and values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"
#include "tools/numbers.h"

namespace shardkeep {

struct InspectOptions {
  /// The keys to list, as matches() takes them. Without it, all are listed.
  std::optional<std::string> pattern = {};
  /// Whether to read the values, and the first elements of each tensor.
  bool with_values = false;
  /// Whether to read each tensor whole, for its least, greatest and mean element.
  bool with_statistics = false;
};

/// What a checkpoint holds.
struct Inspection {
  /// One stored piece of a tensor.
  struct Shard {
    Box box;
    /// The rank that wrote it, or kNone if the format does not tell.
    int writer = kNone;
    /// How many ranks held it, or 0 if the format does not tell.
    std::size_t holders = 0;
    std::string file;
  };
  /// One leaf of the saved tree: a tensor or a value.
  struct Entry {
    std::string name;
    /// The keys that lead to it.
    std::vector<std::string> path = {};
    /// Null for a value.
    const DType* dtype = nullptr;
    std::string dtype_name = {};
    Dims shape = {};
    /// Nothing for a dtype that shardkeep does not know.
    std::optional<std::int64_t> bytes = {};
    int pieces = 0;
    /// The earlier key that has the same data, or "".
    std::string tied_to = {};
    std::optional<std::string> value = {};
    std::vector<std::string> first_elements = {};
    std::optional<Statistics> statistics = {};
    /// Why the entry cannot be read, or could not be when values or statistics were asked for.
    std::string remark = {};
    /// The pieces, which are listed only if this is the one tensor that matches.
    std::vector<Shard> shards = {};
  };
  /// The files of one rank, or a single file where the format does not tell who wrote it.
  struct Writer {
    int rank = kNone;
    std::string file = {};
    int files = 0;
    std::int64_t bytes = 0;
  };

  Format format = Format::Native;
  // Only for the native format:
  std::string id;
  int world_size = 0;
  int copies = 1;
  std::optional<StepLabel> label;

  std::vector<Entry> entries;
  std::vector<Writer> writers;
  /// How many of the checkpoint's data files are not at this path.
  int absent_files = 0;
  /// Whether damage was met while values or statistics were read.
  bool is_damaged = false;
};

/// Reads no data unless values or statistics are asked for. An entry that cannot be read gets a
/// remark, and does not fail the call.
Inspection inspect(const ToolContext& context, const Stores& host_dirs,
                   const InspectOptions& options);

}  // namespace shardkeep
