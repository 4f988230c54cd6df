// Between writing and committing: rank 0 checks that all is durable, and that replicas are equal.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/replicas.h"
#include "format/data_file.h"
#include "group/session.h"

namespace shardkeep {

/// What one rank has done in a save.
struct Evidence {
  std::vector<WrittenFile> written;
  std::vector<Replica> replicas;
};

/// Collective. It takes one round, with a message whose size does not depend on the tensors, and a
/// second only to name a fault. With `lenient`, replicas that differ get a warning.
///
/// On rank 0 it calls `placed` (see complete_files), and returns the manifest's text.
std::string audit(Session& session, const Manifest& manifest, const Evidence& evidence,
                  bool lenient, const std::function<const PlacedItems&()>& placed);

}  // namespace shardkeep
