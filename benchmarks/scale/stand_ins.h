// What stands in for the thousands of ranks other than rank 0, whose states and plans would not all
// fit in one process.
#pragma once

#include <algorithm>
#include <vector>

#include "formats/native/data_file.h"
#include "job.h"
#include "save/planning.h"
#include "save/replicas.h"

namespace shardkeep::scale {

/// A clock that sleeps long, since thousands of threads on a few cores cannot look for messages as
/// often as real hosts could. Its time runs slowly, so that no rank loses patience with another.
class SlowClock final : public Clock {
 public:
  Duration now() override { return Clock::now() / 1000; }
  void sleep(Duration duration) override {
    Clock::sleep(std::max<Duration>(duration, std::chrono::milliseconds(500)));
  }
};

/// What describe() gives on each rank.
std::vector<DedupGather::Parts> describe_ranks(const Job& job);
PlanRequest request_of(int rank, DedupGather::Parts description);

/// Takes part in the planning as a rank other than 0, and returns the plan's token. Unlike
/// plan_save(), it does not decode the manifest. The caller keeps CachedPlan::own_parts.
std::uint64_t attend_planning(Session& session, PlanRequest request, std::vector<int>& own_parts);

/// What one rank tells rank 0 after the plan is made.
struct RankReport {
  ReplicaComparison::Digests replicas;
  std::vector<WrittenFile> written;
};

/// Makes up the reports of ranks that have written just what the plan says.
std::vector<RankReport> report_ranks(const Job& job, const Manifest& plan,
                                     const PlacedItems& placed);

}  // namespace shardkeep::scale
