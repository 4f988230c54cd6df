// Writes an export's safetensors files, chunk by chunk, as chunk_exchange.h assembles them.
#pragma once

#include <string>
#include <vector>

#include "save/save.h"
#include "tools/export/file_plan.h"

namespace shardkeep {

/// Collective. Supplies this rank's pieces of `save`, and writes this rank's files to `output`.
/// Returns the entry of each of those for a FileRecord, in order.
std::vector<std::string> write_shards(const Export& job, const Save& save, const FilePlans& files,
                                      Output& output);

}  // namespace shardkeep
