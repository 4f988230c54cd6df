// What the library's calls share: their session, and the filling of tensors.
#pragma once

#include <functional>

#include "load/resolve.h"
#include "save/plan/plan_cache.h"
#include "shardkeep/shardkeep.h"
#include "store/store.h"

namespace shardkeep {

/// Runs the library's collective calls. As a friend of Rank, it is also the way to a rank's state.
class Collective {
 public:
  using Work = std::function<void(Session&, Store&)>;

  static Group& group_of(const Rank& rank);
  static std::shared_ptr<PlanCache> plans_of(const Rank& rank);
  /// The core's form of the timeout. An invalid one gives the default, for run() to refuse.
  static SessionOptions session_options(const Options& options);

  /// Collective. Runs `work` in a session of its own, on the store at `path`, and throws any
  /// failure as a CheckpointError. Arguments are checked once the ranks have met, so that all hear
  /// of a bad one.
  static Report run(const char* verb, const std::filesystem::path& path, const Rank& rank,
                    const Options& options, const Work& work);
};

/// Collective. Fills `into` from the checkpoint that `found` describes, and returns how many bytes
/// could not be verified.
std::int64_t fill_tensors(Session& session, Store& store, ResolvedCheckpoint found,
                          const Tensors& into, const Options& options);

}  // namespace shardkeep
