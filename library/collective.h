// What the library's calls share.
#pragma once

#include <functional>

#include "load/resolve.h"
#include "save/plan/plan_cache.h"
#include "shardkeep/shardkeep.h"
#include "store/store.h"

namespace shardkeep {

/// One public call. Bad arguments are found once the ranks have met, so that all hear of them.
class Collective {
 public:
  using Work = std::function<void(Session&, Store&)>;

  static Group& group_of(const Rank& rank);
  static std::shared_ptr<PlanCache> plans_of(const Rank& rank);
  static SessionOptions session_options(const Options& options);

  /// Runs `work` on the store at `path`, and throws any failure as a CheckpointError.
  static Report run(const char* verb, const std::filesystem::path& path, const Rank& rank,
                    const Options& options, const Work& work);
};

/// Collective. Fills `into` from the checkpoint that `found` describes, and returns how many bytes
/// could not be verified.
std::int64_t fill_tensors(Session& session, Store& store, ResolvedCheckpoint found,
                          const Tensors& into, const Options& options);

}  // namespace shardkeep
