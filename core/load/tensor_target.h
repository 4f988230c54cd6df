// The LoadTarget of C++ callers, whose state has only tensors.
#pragma once

#include <vector>

#include "load/load.h"

namespace shardkeep {

/// Fills each tensor of a State in place. A tensor that the checkpoint lacks, or that was saved as
/// a tensor subclass, fails the load before any memory has changed.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces, with some defaults
class TensorTarget final : public LoadTarget, private LeafReceiver {
 public:
  /// `stager` may be null if all tensors lie in host memory. Both must outlive the target.
  explicit TensorTarget(const State& state, Stager* stager = nullptr)
      : state_(&state), stager_(stager) {}

  const State& describe(Checkpoint& checkpoint) override;
  LeafReceiver& accept(std::vector<ResultNode> result, const MatchReport& report) override;

 private:
  Destinations wanted_boxes() override { return destinations_; }
  TensorReads plan_tensors(const std::vector<std::vector<Overlap>>& overlaps) override;

  const State* state_;
  Stager* stager_;
  const Manifest* manifest_ = nullptr;  // for messages
  Destinations destinations_;
};

}  // namespace shardkeep
