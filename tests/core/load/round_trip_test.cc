// What N ranks save, M ranks load exactly, within the bounds on requests, staging and balance.
#include <algorithm>
#include <array>
#include <deque>

#include "formats/native/manifest_json.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"
#include "support/properties.h"

namespace shardkeep::test {
namespace {

Manifest manifest_in(MemoryStore& store) {
  return decode_manifest(store.contents(store.files("manifest.").at(0)));
}

Model pick_model() {
  constexpr std::array kDTypes{"uint8", "bfloat16", "float32", "int64", "complex128"};
  Model model(pick(1, 5));
  for (std::size_t i = 0; i < model.size(); ++i) {
    model[i] = {.name = concat("t", i),
                .dtype = kDTypes.at(pick(0, 4)),
                .shape = pick_shape(),
                .boxes = {}};
  }
  return model;
}

/// Gives each box to a few ranks, maybe to one of them twice.
void pick_holders(Tensor& tensor, const std::vector<Box>& boxes, int ranks) {
  tensor.boxes.assign(ranks, {});
  for (const Box& box : boxes) {
    for (int copies = pick(1, 3); copies > 0; --copies) {
      tensor.boxes[pick(0, ranks - 1)].push_back(box);
    }
  }
  tensor.is_on_device = pick(0, 2) == 2;
  tensor.is_strided = pick(0, 2) == 2;
  tensor.is_sliceable = tensor.is_on_device && pick(0, 1) == 1;
}

/// Each directory is seen by a rank or more.
Stores pick_stores(std::deque<MemoryStore>& directories, int ranks) {
  const auto count = static_cast<int>(directories.size());
  const int first = pick(0, count - 1);
  Stores stores;
  for (int rank = 0; rank < ranks; ++rank) stores.push_back(&directories[(first + rank) % count]);
  return stores;
}

TEST(RoundTrip, AnyLayoutOnAnyDirectoriesLoadsExactlyOnAnyOther) {
  check_property(1500 / kThinning, []() -> std::string {
    std::deque<MemoryStore> directories(pick(1, 3));
    const int savers = pick(static_cast<int>(directories.size()), 6);
    const int loaders = pick(static_cast<int>(directories.size()), 6);
    Model saved = pick_model();
    Model wanted = saved;
    std::int64_t declared_bytes = 0;
    for (Tensor& tensor : saved) {
      pick_holders(tensor, pick_tiling(tensor.shape), savers);
      declared_bytes += Box::whole(tensor.shape).elements() * dtype_named(tensor.dtype).size;
    }
    for (Tensor& tensor : wanted) {
      std::vector<Box> boxes = pick_tiling(tensor.shape);
      if (pick(0, 1) == 1) boxes = {pick_box(tensor.shape), pick_box(tensor.shape)};
      pick_holders(tensor, boxes, loaders);
    }
    SaveOptions options = tiny_cuts();
    options.piece_bytes = pick(16, 3000);
    options.block_bytes = std::int64_t{16} * pick(1, 20);
    options.memory = pick(0, 1) == 1 ? 1 : limits::kDefaultMemory;
    options.copies = pick(1, 2);
    const auto timing = static_cast<Timing>(pick(0, 2));

    const auto saving =
        succeeded(save_model(pick_stores(directories, savers), saved, 1, options, timing));
    if (!saving) return saving.message();
    const Manifest manifest = manifest_in(directories.front());
    std::int64_t stored_bytes = 0;
    manifest.for_each_piece([&](PieceId id) { stored_bytes += manifest.piece_bytes(id); });
    if (stored_bytes != declared_bytes) return "an element is stored twice";
    if (options.copies == 2 && directories.size() > 1) directories.pop_back();
    const std::string loaded =
        load_model(pick_stores(directories, loaders), wanted, options.memory);
    return loaded == "version 1" ? "" : loaded;
  });
}

TEST(RoundTrip, LargeTensorsCrossEveryBufferOfTheRealLimits) {
  std::deque<MemoryStore> hosts(2);
  const auto model = [](int ranks, std::size_t axis) {
    return Model{Tensor::sharded("a", {701, 1033}, ranks, axis),
                 Tensor::replicated("b", {300'001}, ranks)};
  };
  ASSERT_TRUE(succeeded(save_model({&hosts[0], &hosts[1]}, model(2, 0), 1, {})));
  EXPECT_EQ(load_model({&hosts[1], &hosts[0], &hosts[0]}, model(3, 0)), "version 1");
  EXPECT_EQ(load_model({&hosts[1], &hosts[0]}, model(2, 1), 1), "version 1");
}

TEST(Snapshot, HoldsOnlyWhatTheRankWrites) {
  for (const bool is_on_device : {false, true}) {
    Model model{Tensor::replicated("a", {600, 1024}, 2), Tensor::replicated("b", {600, 1024}, 2)};
    for (Tensor& tensor : model) tensor.is_on_device = tensor.is_sliceable = is_on_device;
    MemoryStore store;
    ASSERT_TRUE(succeeded(save_model({&store, &store}, model, 1, {}, Timing::Overlapped)));
    EXPECT_EQ(load_model({&store, &store}, model), "version 1");
    const auto save_versions = [&](bool do_replicas_differ) {
      return run_call(2, [&](Session& session) {
        RankState mine(model, session.rank());
        mine.fill(do_replicas_differ ? 1 + session.rank() : 1);
        Save save(session, store, mine.state(), &mine, {});
        save.take_snapshot(/*overlaps=*/false);
        EXPECT_EQ(mine.snapshot_bytes(), (do_replicas_differ ? 2 : 1) * 600 * 1024 * 4);
        save.write_and_commit();
      });
    };
    EXPECT_TRUE(succeeded(save_versions(/*do_replicas_differ=*/false)));
    EXPECT_TRUE(succeeded(save_versions(/*do_replicas_differ=*/true)));
  }
}

TEST(Balance, HostsDifferByNoMoreThanOnePieceWhenAllIsReplicated) {
  check_property(300 / kThinning, []() -> std::string {
    std::deque<MemoryStore> hosts(pick(2, 4));
    const int ranks = pick(static_cast<int>(hosts.size()), 8);
    const Stores stores = pick_stores(hosts, ranks);
    Model model(pick(1, 12));
    for (std::size_t i = 0; i < model.size(); ++i) {
      model[i] = Tensor::replicated(concat("t", i), pick_shape(), ranks);
    }
    SaveOptions options = tiny_cuts();
    options.piece_bytes = pick(64, 2000);
    if (const auto saving = succeeded(save_model(stores, model, 1, options)); !saving) {
      return saving.message();
    }
    const Manifest manifest = manifest_in(hosts.front());
    std::map<Store*, std::int64_t> written;
    for (Store* store : stores) written[store] = 0;
    std::int64_t largest = 0;
    manifest.for_each_piece([&](PieceId id) {
      written[stores[manifest.stream_of(id).rank]] += manifest.piece_bytes(id);
      largest = std::max(largest, manifest.piece_bytes(id));
    });
    const auto [least, most] =
        std::ranges::minmax_element(written, {}, [](const auto& host) { return host.second; });
    return most->second - least->second <= largest ? ""
                                                   : concat(least->second, " and ", most->second);
  });
}

TEST(Balance, AColumnThatEachHostHoldsTwiceIsStoredOnceAndBothHostsWrite) {
  const Box left{{0, 0}, {2, 1}};
  const Box right{{0, 1}, {2, 1}};
  const std::vector<Box> devices{left, right, left, right};
  const Model model{{.name = "weight",
                     .dtype = "float32",
                     .shape = {2, 2},
                     .boxes = {devices, devices},
                     .is_on_device = true}};
  std::deque<MemoryStore> hosts(2);
  ASSERT_TRUE(succeeded(save_model({&hosts[0], &hosts[1]}, model, 1, {})));
  EXPECT_EQ(manifest_in(hosts[0]).layouts.at(0).pieces.boxes(), (std::vector{left, right}));
  for (MemoryStore& host : hosts) {
    EXPECT_EQ(host.files("data.").size(), 1);
    EXPECT_EQ(host.files(".metadata").size(), 1);
  }
  EXPECT_EQ(load_model({&hosts[0], &hosts[1]}, model), "version 1");
}

TEST(Balance, ARankWithNothingToWriteCreatesNoFile) {
  MemoryStore store;
  ASSERT_TRUE(succeeded(save_model(Stores(4, &store), {Tensor::sharded("w", {2, 3}, 4)}, 1)));
  EXPECT_EQ(store.files("data.").size(), 2);
}

TEST(Reads, TakeOnlyTheWantedBlocksInFewRequests) {
  MemoryStore real;
  Model saved{Tensor::replicated("large", {2048, 1024}, 1)};
  for (int i = 0; i < 400; ++i) saved.push_back(Tensor::replicated(concat("small", i), {256}, 1));
  ASSERT_TRUE(succeeded(save_model({&real}, saved, 1, {})));

  std::atomic<std::int64_t> bytes = 0;
  std::atomic<int> requests = 0;
  FaultyStore counted(real, {.before = [&](const Operation& operation) {
                        if (operation.verb != "read" || !operation.name.starts_with("data."))
                          return;
                        bytes += operation.bytes;
                        ++requests;
                      }});
  Tensor eighth = saved.front();
  eighth.boxes = {{{{300, 0}, {256, 1024}}}};
  EXPECT_EQ(load_model({&counted}, {eighth}), "version 1");
  EXPECT_LT(bytes, limits::kMiB * 11 / 10);

  requests = 0;
  EXPECT_EQ(load_model({&counted}, Model(saved.begin() + 1, saved.end())), "version 1");
  EXPECT_EQ(requests, 2);  // the index, and all 400
}

TEST(Staging, StaysWithinTheBudgetOrOneTensor) {
  constexpr std::int64_t kBudget = 8 * limits::kMiB;
  constexpr std::int64_t kTensorBytes = limits::kMiB;
  Model model;
  for (int i = 0; i < 12; ++i) {
    model.push_back({.name = concat("t", i),
                     .dtype = "complex128",
                     .shape = {kTensorBytes / 16},
                     .boxes = {{Box::whole({kTensorBytes / 16})}},
                     .is_on_device = true});
  }
  for (const std::int64_t budget : {kBudget, std::int64_t{1}}) {
    MemoryStore store;
    RankState source(model, 0);
    RankState target(model, 0);
    source.fill(1);
    ASSERT_TRUE(succeeded(run_call(1, [&](Session& session) {
      Save(session, store, source.state(), &source, {.memory = budget}).write_and_commit();
      load_into(session, store, target, budget);
    })));
    EXPECT_TRUE(target.holds(1));
    EXPECT_LE(source.peak_staged_bytes(), std::max(budget, kTensorBytes));
    EXPECT_LE(target.peak_staged_bytes(), std::max(budget, kTensorBytes));
  }
}

}  // namespace
}  // namespace shardkeep::test
