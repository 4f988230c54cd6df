#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"
#include "tools/numbers.h"

namespace shardkeep {

struct InspectOptions {
  std::optional<std::string> pattern = {};
  bool with_values = false;
  bool with_statistics = false;
};

struct Inspection {
  struct Shard {
    Box box;
    /// kNone if the format does not tell.
    int writer = kNone;
    std::size_t holders = 0;
    std::string file;
  };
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
    std::string tied_to = {};
    std::optional<std::string> value = {};
    std::vector<std::string> first_elements = {};
    std::optional<Statistics> statistics = {};
    /// Why there are no values or statistics, if they were asked for.
    std::string remark = {};
    /// Only if it is the one tensor that matches.
    std::vector<Shard> shards = {};
  };
  /// A rank, or where the format knows none, a file.
  struct Writer {
    int rank = kNone;
    std::string file = {};
    int files = 0;
    std::int64_t bytes = 0;
  };

  Format format = Format::Native;
  // Only for shardkeep's own:
  std::string id;
  int world_size = 0;
  int copies = 1;
  std::optional<StepLabel> label;

  std::vector<Entry> entries;
  std::vector<Writer> writers;
  int absent_files = 0;
  /// In what was read for values or statistics.
  bool is_damaged = false;
};

/// It reads no data unless values or statistics are asked for.
Inspection inspect(const ToolContext& context, const Stores& parts, const InspectOptions& options);

}  // namespace shardkeep
