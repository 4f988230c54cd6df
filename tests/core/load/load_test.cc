// The entry point of a load: the order in which it calls a front end, and when it starts again.
#include "load/load.h"

#include "load/tensor_target.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

using Calls = std::vector<std::string>;

/// Fills a rank's tensors, and notes each call together with whether they have been filled by then.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces, with some defaults
class RecordingTarget final : public LoadTarget, private LeafReceiver {
 public:
  explicit RecordingTarget(const Model& model) : mine_(model, 0), tensors_(mine_.state()) {}

  [[nodiscard]] const Calls& calls() const { return calls_; }

  std::optional<Selection> select(const Checkpoint& /*checkpoint*/) override {
    note("select");
    return std::nullopt;
  }
  const State& describe(Checkpoint& checkpoint) override {
    note("describe");
    return tensors_.describe(checkpoint);
  }
  LeafReceiver& accept(std::vector<ResultNode> result, const MatchReport& report) override {
    note("accept");
    receiver_ = &tensors_.accept(std::move(result), report);
    return *this;
  }
  void hand_over(const LoadOutcome& /*outcome*/) override { note("hand_over"); }

 private:
  PickleReads values() override {
    note("values");
    return {};
  }
  void allocate() override { note("allocate"); }
  Destinations wanted_boxes() override {
    note("wanted_boxes");
    return receiver_->wanted_boxes();
  }
  TensorReads plan_tensors(const std::vector<std::vector<Overlap>>& overlaps) override {
    note("plan_tensors");
    return receiver_->plan_tensors(overlaps);
  }
  void finish() override { note("finish"); }

  void note(const std::string& call) {
    calls_.push_back(mine_.holds(1) ? call + ", filled" : call);
  }

  RankState mine_;
  TensorTarget tensors_;
  LeafReceiver* receiver_ = nullptr;
  Calls calls_;
};

/// The calls of a load into `model`, of a checkpoint whose one tensor "w" has four elements.
Calls calls_of_load(const Model& model) {
  MemoryStore store;
  EXPECT_TRUE(succeeded(save_model({&store}, {Tensor::replicated("w", {4}, 1)}, 1)));
  RecordingTarget target(model);
  run_call(1, [&](Session& session) {
    load(session, store, CheckpointChoice{}, LoadOptions{}, target);
  });
  return target.calls();
}

TEST(Load, CallsItsTargetInTheOrderOfTheSteps) {
  EXPECT_EQ(calls_of_load({Tensor::replicated("w", {4}, 1)}),
            (Calls{"select", "describe", "accept", "values", "allocate", "plan_tensors",
                   "finish, filled", "hand_over, filled"}));
}

TEST(Load, EndsBeforeAnyReadIfTheStateDoesNotMatch) {
  EXPECT_EQ(calls_of_load({Tensor::replicated("w", {5}, 1)}), (Calls{"select", "describe"}));
}

/// How often a call is made that fails with `code` so many times, and whether it then succeeds.
std::pair<int, bool> retries_after(ErrorCode code, int failures) {
  int calls = 0;
  const bool has_succeeded = succeeds([&] {
    retry_if_step_deleted([&] {
      if (++calls <= failures) fail(code, "it has failed");
    });
  });
  return {calls, has_succeeded};
}

TEST(Load, StartsAgainOnlyForADeletedStepAndNotForEver) {
  EXPECT_EQ(retries_after(ErrorCode::StepDeleted, 2), std::pair(3, true));
  EXPECT_EQ(retries_after(ErrorCode::StepDeleted, 1000), std::pair(limits::kOvertakenLoads, false));
  EXPECT_EQ(retries_after(ErrorCode::Stale, 1), std::pair(1, false));
  EXPECT_EQ(retries_after(ErrorCode::FileLost, 1), std::pair(1, false));
}

}  // namespace
}  // namespace shardkeep::test
