#pragma once

#include <vector>

#include "format/data_file.h"
#include "format/manifest.h"

namespace shardkeep {

/// The last check before a commit, made on what the ranks report as durable and not on the plan:
/// every element of every declared tensor is stored exactly once, where both indexes say.
/// `placed` is place_items(manifest). Returns the manifest's list of files, completed.
std::vector<DataFile> prove_whole(const Manifest& manifest,
                                  const std::vector<std::vector<Item>>& placed,
                                  const std::vector<WrittenFile>& written);

}  // namespace shardkeep
