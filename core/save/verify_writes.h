// Between writing and committing: rank 0 checks that every piece is durable, exactly once.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"

namespace shardkeep {

/// Collective. It takes one round, with a message whose size does not depend on the tensors, and a
/// second only to name a fault. `written` are this rank's files.
///
/// On rank 0 it calls `placed` (see complete_files), and returns the manifest's text.
std::string verify_writes(Session& session, const Manifest& manifest,
                          const std::vector<WrittenFile>& written,
                          const std::function<const PlacedItems&()>& placed);

}  // namespace shardkeep
