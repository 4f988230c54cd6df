// The round between writing and committing, in which rank 0 checks that every piece is durable,
// exactly once. plan/coverage_check.h has the arithmetic.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"

namespace shardkeep {

/// Collective. Sends rank 0 a receipt for each of this rank's `written` files. Returns the text of
/// the complete manifest on rank 0, and "" elsewhere. Throws if the files are not as planned.
///
/// The check takes one round, whose messages do not grow with the tensors, and a second only to
/// name a fault. Rank 0 calls `placed` for the argument of complete_files(), but only once all
/// receipts are in, because that call may have to wait.
std::string verify_writes(Session& session, const Manifest& manifest,
                          const std::vector<WrittenFile>& written,
                          const std::function<const PlacedItems&()>& placed);

}  // namespace shardkeep
