// The rounds in which the ranks agree on who writes what. The planning itself is in plan/.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "communication/session.h"
#include "save/plan/description.h"
#include "save/plan/plan_cache.h"
#include "save/save_options.h"

namespace shardkeep {

/// How many data files the storage takes well at once.
struct LaneLimits {
  int per_host = 1;
  int per_rank = 1;

  static auto fields(auto& self) { return std::tie(self.per_host, self.per_rank); }
};

/// What rank 0 needs to know of a rank, apart from its state and its host.
struct RankResources {
  LaneLimits lanes = {};
  /// See the function of this name in replicas.h.
  bool has_uncompared_local_replicas = false;
  /// The tokens of the plans in this rank's cache. plan_save() fills them in.
  std::vector<std::uint64_t> cached_plans = {};

  static auto fields(auto& self) {
    return std::tie(self.lanes, self.has_uncompared_local_replicas, self.cached_plans);
  }
};

/// What each rank sends to rank 0.
struct PlanRequest {
  /// The result of describe().
  DedupGather::Parts description;
  RankResources resources;
  /// SaveOptions::machine.
  std::string machine;

  /// Returns the message. Each field is a part of its own, so that what ranks share travels once.
  DedupGather::Parts encode() &&;
};

/// What rank 0 sends back to every rank.
struct PlanReply {
  /// CachedPlan::token of the plan, which is either in every rank's cache or new.
  std::uint64_t token = 0;
  /// For a cached plan, the sizes that its values have in this save.
  SizeRuns value_sizes = {};
  /// For a new plan, its encoded manifest.
  std::string manifest = {};
  PlanDetails details = {};

  static auto fields(auto& self) {
    return std::tie(self.token, self.value_sizes, self.manifest, self.details);
  }
};

/// Who writes what. All ranks have the same.
struct Plan {
  /// The manifest to commit, as yet without its save id and the sizes and checksums of its files.
  std::shared_ptr<Manifest> manifest;
  PlanDetails details;
};

/// Collective, in two rounds, or in one if the state is laid out as in the last save. Reuses a
/// cached plan if it fits and every rank has it. Throws what merge_states() throws.
Plan plan_save(Session& session, PlanRequest request, const SaveOptions& options);

}  // namespace shardkeep
