// The pipeline between a device and the storage: what overlaps, and what never may.
#include "state/staging.h"

#include <algorithm>
#include <deque>
#include <future>

#include "support/job.h"
#include "support/memory_store.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

/// A device that only notes where the staged batches lie in the ring.
class RingWatcher final : public Stager {
 public:
  void stage(const std::vector<StagedSlice*>& batch, const RingPlace& place) override {
    std::int64_t end = place.offset;
    for (const StagedSlice* slice : batch) end += slice->staged_bytes;
    has_clash |= end > place.ring_bytes || std::ranges::any_of(staged_, [&](const auto& other) {
                   return other.first < end && place.offset < other.second;
                 });
    staged_.emplace_back(place.offset, end);
    ring_bytes = place.ring_bytes;
  }
  void release(const std::vector<StagedSlice*>& /*batch*/) override {
    staged_.pop_front();
    on_release();
  }
  std::vector<BlockSums> sum_blocks(const std::vector<int>& /*arrays*/) override { return {}; }
  std::byte* reserve(std::int64_t /*bytes*/) override { return nullptr; }
  void extract(const std::vector<Extract>& /*extracts*/, std::int64_t /*spare*/) override {}

  std::function<void()> on_release = [] {};
  bool has_clash = false;
  std::int64_t ring_bytes = 0;

 private:
  std::deque<std::pair<std::int64_t, std::int64_t>> staged_;
};

TEST(Batches, NeverOverlapInTheRingNorOutgrowIt) {
  check_property(200, []() -> std::string {
    std::vector<StagedSlice> slices(pick(0, 30));
    std::int64_t largest = 1024;
    for (StagedSlice& slice : slices) {
      slice.staged_bytes = pick(0, 8) == 0 ? pick(0, 2000) : pick(0, 200);
      largest = std::max(largest, slice.staged_bytes);
    }
    RingWatcher device;
    TaskQueue queue({1});
    Batches(slices, &device, StagingBudget::within(1024)).run(queue, [] {}, [](const auto&) {});
    return device.has_clash || device.ring_bytes > largest ? "they do" : "";
  });
}

TEST(Batches, AreWorkedOnWhileTheDeviceCopiesAnEarlierOne) {
  std::vector slices(2, StagedSlice{.staged_bytes = 256});
  std::promise<void> is_copying;
  std::promise<void> has_worked;
  RingWatcher device;
  device.on_release = [&] {
    is_copying.set_value();
    has_worked.get_future().wait();
    device.on_release = [] {};
  };
  TaskQueue queue({1});
  int done = 0;
  Batches(slices, &device, StagingBudget::within(1024))
      .run(
          queue, [] {},
          [&](const Batches::Batch& batch) {
            queue.add(/*pool=*/0, /*count=*/1, [&, batch](const TaskQueue::Context& /*on*/) {
              ++done;
              if (batch.begin == 0) return;
              is_copying.get_future().wait();
              has_worked.set_value();
            });
          });
  EXPECT_EQ(done, 2);
}

TEST(Batches, OfASaveHaveWorkForEveryFileThoughAPieceIsLargerThanTheBudget) {
  constexpr std::int64_t kRows = 256;
  Model model;
  for (const char* name : {"a", "b"}) {
    Tensor& tensor = model.emplace_back(Tensor::replicated(name, {kRows, 511}, 1));
    tensor.dtype = "complex128";
    tensor.is_on_device = tensor.is_sliceable = true;
  }
  MemoryStore store;
  RankState source(model, 0);
  source.fill(1);
  ASSERT_TRUE(succeeded(run_call(1, [&](Session& session) {
    Save save(session, store, source.state(), &source,
              {.memory = 4 * limits::kMiB, .bytes_per_lane = limits::kMiB, .threads = 2});
    WriteTasks tasks = save.write_tasks();
    tasks.spread_over_lanes(save.plan(), /*lanes=*/2);
    ASSERT_GT(tasks.slices.size(), 8);
    for (std::size_t i = 0; i < tasks.slices.size(); i += 2) {
      EXPECT_NE(tasks.writes_by_slice[i][0].lane, tasks.writes_by_slice[i + 1][0].lane);
    }
    save.write_and_commit();
  })));
  EXPECT_LE(source.peak_staged_bytes(), limits::kMiB);
  EXPECT_EQ(load_model({&store}, model), "version 1");
}

}  // namespace
}  // namespace shardkeep::test
