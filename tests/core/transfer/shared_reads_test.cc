// Ranks that want the same bytes read them once, whatever their layouts and batches.
#include <algorithm>
#include <atomic>

#include "communication/thread_group.h"
#include "load/batch_plan.h"
#include "load/load.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

/// A store as several ranks see it. It counts what they read of data files.
class SharedStore {
 public:
  explicit SharedStore(Store::Traits traits)
      : counted_(real_, {.before =
                             [this](const Operation& operation) {
                               if (operation.verb != "read") return;
                               if (operation.name.starts_with("data.")) bytes_ += operation.bytes;
                             },
                         .traits = std::move(traits)}) {}

  /// Saves version 1 of a model that one rank holds.
  void save(const Model& model, const SaveOptions& options = {}) {
    ASSERT_TRUE(succeeded(save_model({&real_}, model, 1, options)));
  }

  /// Reads the model, with each rank on a machine of its own. Returns the bytes that were read.
  std::int64_t read(const Model& model, const TensorReadOptions& options = {}) {
    bytes_ = 0;
    EXPECT_TRUE(succeeded(attempt(model, options)));
    return bytes_;
  }

  Outcome attempt(const Model& model, const TensorReadOptions& options) {
    return run_call(static_cast<int>(model.front().boxes.size()), [&](Session& session) {
      RankState mine(model, session.rank());
      Destinations destinations{.arrays = mine.state().arrays};
      for (int i = 0; i < std::ssize(model); ++i) destinations.sources.push_back(i);
      TensorReadOptions own = options;
      own.stager = &mine;
      own.machine = concat("machine ", session.rank());
      Checkpoint(counted_, resolve_checkpoint(session, counted_)).read(session, destinations, own);
      if (!mine.holds(1)) fail(ErrorCode::Other, "a rank has got wrong elements");
    });
  }

  MemoryStore& files() { return real_; }

 private:
  MemoryStore real_;
  std::atomic<std::int64_t> bytes_ = 0;
  FaultyStore counted_;
};

/// A model of 6 MiB with few elements, which are slow to check, as `ranks` want it.
Model wide_model(int ranks, std::optional<std::size_t> axis, bool is_on_device = false) {
  Model model;
  for (const char* name : {"a", "b", "c"}) {
    const Dims shape{512, 256};
    Tensor& tensor = model.emplace_back(axis ? Tensor::sharded(name, shape, ranks, *axis)
                                             : Tensor::replicated(name, shape, ranks));
    tensor.dtype = "complex128";
    tensor.is_on_device = tensor.is_sliceable = is_on_device;
  }
  return model;
}
constexpr std::int64_t kWideBytes = 6 * limits::kMiB;
constexpr std::int64_t kOnce = kWideBytes * 105 / 100;

TEST(SharedReads, AnyBoxesOnAnyRanksGetTheirElements) {
  check_property(400 / kThinning, []() -> std::string {
    const int ranks = pick(2, 5);
    Model saved;
    Model wanted;
    for (int i = pick(1, 4); i > 0; --i) {
      Tensor tensor{.name = concat("t", i), .dtype = "int64", .shape = pick_shape(), .boxes = {}};
      tensor.boxes = {pick_tiling(tensor.shape)};
      saved.push_back(tensor);
      tensor.boxes.assign(ranks, {});
      for (std::vector<Box>& boxes : tensor.boxes) {
        for (int count = pick(0, 2); count > 0; --count) {
          boxes.push_back(pick(0, 2) == 0 ? Box::whole(tensor.shape) : pick_box(tensor.shape));
        }
      }
      tensor.is_strided = pick(0, 2) == 2;
      tensor.is_on_device = pick(0, 2) == 2;
      tensor.is_sliceable = tensor.is_on_device && pick(0, 1) == 1;
      wanted.push_back(tensor);
    }
    SharedStore store({});
    store.save(saved, tiny_cuts());
    const std::int64_t memory = pick(0, 1) == 1 ? 1 : limits::kDefaultMemory;
    const auto reading =
        succeeded(store.attempt(wanted, {.memory = memory, .sharing = ReadSharing::Always}));
    return reading ? "" : reading.message();
  });
}

TEST(SharedReads, EachByteLeavesABucketOnce) {
  SharedStore bucket({.is_remote = true, .is_bucket = true});
  bucket.save(wide_model(1, std::nullopt));
  EXPECT_LE(bucket.read(wide_model(3, std::nullopt)), kOnce);
  EXPECT_LE(bucket.read(wide_model(3, /*axis=*/1)), kOnce);
  // Columns of unequal width, which pass through a device in several batches.
  EXPECT_LE(bucket.read(wide_model(3, /*axis=*/1, true), {.memory = 8 * limits::kMiB}), kOnce);
  EXPECT_GE(bucket.read(wide_model(2, /*axis=*/1), {.sharing = ReadSharing::Never}),
            2 * kWideBytes);
}

TEST(SharedReads, ADiskIsSharedOnlyOnRequest) {
  SharedStore disk({});
  disk.save(wide_model(1, std::nullopt));
  EXPECT_GE(disk.read(wide_model(2, /*axis=*/1)), 2 * kWideBytes);
  EXPECT_LE(disk.read(wide_model(2, /*axis=*/1), {.sharing = ReadSharing::Always}), kOnce);
}

TEST(SharedReads, DamageIsFoundByItsReaderAndRaisedOnAll) {
  SharedStore store({});
  const Model model{Tensor::replicated("w", {40, 40}, 3)};
  store.save({Tensor::replicated("w", {40, 40}, 1)});
  const std::string name = store.files().files("data.").front();
  std::string contents = store.files().contents(name);
  contents[contents.size() / 2] ^= 1;
  store.files().put(name, contents);
  EXPECT_TRUE(all_fail_with(store.attempt(model, {.sharing = ReadSharing::Always}),
                            {.code = ErrorCode::Damaged, .key = "w"}));
}

/// A clock that stands still unless it is told to move.
class SteppedClock final : public Clock {
 public:
  Duration now() override { return Duration(microseconds); }

  std::atomic<std::int64_t> microseconds = 0;
};

TEST(ManyBytes, AreSharedOnANetworkFileSystemOnlyIfItIsSlow) {
  constexpr std::int64_t kBytes = 8 * limits::kTimedReadBytes;
  const Model model{Tensor::replicated("w", {kBytes / 4096, 1024}, 2)};
  MemoryStore files;
  ASSERT_TRUE(succeeded(run_call(1, [&](Session& session) {
    RankState mine(model, 0);
    Save(session, files, mine.state(), &mine, {}).write_and_commit();
  })));
  const auto bytes_read_at = [&](std::int64_t bytes_per_microsecond) {
    SteppedClock clock;
    std::atomic<std::int64_t> bytes = 0;
    const auto take_time = [&](const Operation& operation) {
      if (operation.verb != "read" || !operation.name.starts_with("data.")) return;
      bytes += operation.bytes;
      clock.microseconds += operation.bytes / bytes_per_microsecond;
    };
    FaultyStore store(files, {.before = take_time, .traits = {.is_on_network = true}});
    const auto groups = make_thread_groups(2);
    EXPECT_TRUE(succeeded(run_ranks(2, [&](int rank) {
      Session session(*groups[rank], {.verb = "use", .typed_path = "ckpt", .resolved_path = "ckpt"},
                      {.clock = &clock});
      session.run([&] {
        RankState mine(model, rank);
        Checkpoint(store, resolve_checkpoint(session, store))
            .read(session, {.arrays = mine.state().arrays, .sources = {0}},
                  {.machine = concat("machine ", rank)});
      });
    })));
    return bytes.load();
  };
  // Once, and each rank's timed read.
  EXPECT_LE(bytes_read_at(100), (kBytes * 105 / 100) + (2 * limits::kTimedReadBytes));
  EXPECT_GE(bytes_read_at(10'000), 2 * kBytes);
}

/// A rank that wants cells [first, first + count).
ReadInterest wanting(std::uint64_t first, std::uint64_t count, std::uint32_t machine = 0) {
  ReadInterest interest{.wish = ReadInterest::Wish::Share,
                        .machine = machine,
                        .bytes = static_cast<std::int64_t>(count)};
  for (std::uint64_t cell = first; cell < first + count; ++cell) interest.sketch.push_back(cell);
  return interest;
}

TEST(Teams, HoldOnlyRanksThatOverlap) {
  // Two shards with two replicas each, which have one cell in common; and a rank with nothing.
  const auto teams = choose_teams(
      {wanting(0, 32), wanting(31, 32), wanting(0, 32), wanting(31, 32), wanting(0, 0)});
  EXPECT_EQ(teams[0].members, (Ranks{0, 2}));
  EXPECT_EQ(teams[3].members, (Ranks{1, 3}));
  EXPECT_EQ(teams[4].members, Ranks{});
  EXPECT_FALSE(choose_teams({wanting(0, 32), wanting(32, 32)})[0].has_job_teams);
  EXPECT_EQ(choose_teams({wanting(0, 8), wanting(8, 8), wanting(0, 32)})[0].members,
            (Ranks{0, 1, 2}));
}

TEST(Teams, AreBoundedAndKeepAMachineTogether) {
  std::vector<ReadInterest> replicas;
  replicas.reserve(2 * limits::kTeamRanks);
  for (std::uint32_t rank = 0; rank < 2 * limits::kTeamRanks; ++rank) {
    replicas.push_back(wanting(0, 32, /*machine=*/rank % 2));
  }
  const auto teams = choose_teams(replicas);
  EXPECT_EQ(teams[1].members.size(), limits::kTeamRanks);
  EXPECT_TRUE(std::ranges::all_of(teams[1].members, [](int rank) { return rank % 2 == 1; }));
}

TEST(Teams, OnANetworkFileSystemSpanMachinesAndDependOnItsSpeed) {
  std::vector interests{wanting(0, 32), wanting(0, 32)};
  for (ReadInterest& one : interests) one.wish = ReadInterest::Wish::ShareIfStorageIsSlow;
  EXPECT_FALSE(choose_teams(interests)[0].has_job_teams);
  EXPECT_TRUE(choose_teams(interests)[0].has_neighbour);
  interests[1].machine = 1;
  EXPECT_TRUE(choose_teams(interests)[0].depends_on_timing);
  EXPECT_FALSE(choose_teams(interests)[0].has_neighbour);
}

TEST(Teams, CutTheirBatchesAtTheSamePlaces) {
  SliceList narrow{.batch_bytes = 30};
  SliceList wide{.batch_bytes = 30};
  for (int array = 0; array < 5; ++array) {
    narrow.slices.push_back({.start = {array, 0}, .staged_bytes = 10});
    if (array != 1) wide.slices.push_back({.start = {array, 0}, .staged_bytes = 16});
  }
  using Ends = std::vector<std::vector<std::size_t>>;
  EXPECT_EQ(align_batches({narrow, wide}), (Ends{{2, 3, 4, 5}, {1, 2, 3, 4}}));
  EXPECT_EQ(align_batches({narrow, {}}), (Ends{{3, 5}, {0, 0}}));
}

}  // namespace
}  // namespace shardkeep::test
