// Whatever happens during a save, the path holds one whole checkpoint.
#include <deque>
#include <future>

#include "formats/dcp/index_writer.h"
#include "manifest/file_names.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

Model rows_and_bias(int ranks) {
  return {Tensor::sharded("rows", {9, 8}, ranks), Tensor::replicated("bias", {100}, ranks)};
}

/// The save that stock readers get from this directory.
std::string indexed_save(MemoryStore& store) {
  return dcp_index_owner(store.contents(kDcpIndexName)).value_or("none");
}

void expect_only_one_checkpoint(MemoryStore& store) {
  const std::string id = indexed_save(store);
  EXPECT_EQ(store.files("manifest."), std::vector{manifest_name(id)});
  EXPECT_EQ(store.files("data."), store.files(data_directory(id)));
}

/// A way for the storage to fail.
struct Breakdown {
  /// Each of the two ranks has a directory of its own.
  bool is_private = false;
  /// The operation takes effect before it fails.
  bool loses_reply = false;
  /// Every later operation fails too, and then the power is cut.
  bool is_crash = false;
  MemoryStore::Loss loss = {};
};

/// Overwrites version 1 with version 2, failing storage operation number `fatal`.
/// Returns what a load then gives, or "done" if the save has fewer operations.
std::string overwrite_with(const Breakdown& breakdown, int fatal) {
  std::deque<MemoryStore> disks(2);
  const Stores real{&disks[0], &disks[breakdown.is_private ? 1 : 0]};
  EXPECT_TRUE(succeeded(save_model(real, rows_and_bias(2), 1)));

  std::atomic<int> count = 0;
  const auto trip = [&](const Operation& /*operation*/) {
    const int number = count++;
    if (number == fatal || (number > fatal && breakdown.is_crash))
      fail(ErrorCode::StorageFailed, "the storage broke");
  };
  FaultyStore::Faults faults;
  (breakdown.loses_reply ? faults.after : faults.before) = trip;
  if (breakdown.loses_reply && breakdown.is_crash) {
    faults.before = [&](const Operation& /*operation*/) {
      if (count > fatal) fail(ErrorCode::StorageFailed, "the storage broke");
    };
  }
  FaultyStore first(*real[0], faults);
  FaultyStore second(*real[1], faults);
  const Outcome outcome = save_model({&first, &second}, rows_and_bias(2), 2);
  if (count <= fatal) return "done";
  if (breakdown.is_crash) {
    for (MemoryStore& disk : disks) disk.cut_power(breakdown.loss);
  }

  const std::string loaded = load_model({real[1], real[0], real[0]}, rows_and_bias(3));
  if (succeeded(outcome)) {
    EXPECT_EQ(loaded, "version 2") << "at operation " << fatal;
  } else {
    EXPECT_TRUE(all_fail_with(outcome, {.code = ErrorCode::StorageFailed}, {"the storage broke"}));
  }
  if (!breakdown.is_private) {  // what stock readers are pointed to must be there too
    EXPECT_FALSE(disks[0].files(data_directory(indexed_save(disks[0]))).empty());
  }
  EXPECT_TRUE(succeeded(save_model(real, rows_and_bias(2), 3)));
  EXPECT_EQ(load_model(real, rows_and_bias(2)), "version 3");
  expect_only_one_checkpoint(disks[0]);
  return loaded;
}

void expect_old_or_new_at_every_operation(const Breakdown& breakdown) {
  std::map<std::string, int> results;
  for (int fatal = 0; !results.contains("done"); ++fatal)
    ++results[overwrite_with(breakdown, fatal)];
  EXPECT_GT(results["version 1"], 10);
  EXPECT_GT(results["version 2"], 5);
  EXPECT_EQ(results.size(), 3) << testing::PrintToString(results);
}

TEST(Overwrite, ACrashAtAnyOperationLeavesTheOldCheckpointOrTheNew) {
  using enum MemoryStore::Loss;
  for (const bool is_private : {false, true}) {
    for (const auto loss : {Vanish, Truncate, Garble, Survive}) {
      expect_old_or_new_at_every_operation(
          {.is_private = is_private, .is_crash = true, .loss = loss});
    }
    expect_old_or_new_at_every_operation(
        {.is_private = is_private, .loses_reply = true, .is_crash = true, .loss = Vanish});
  }
}

TEST(Overwrite, OneFailureOrLostReplyAtAnyOperationLeavesTheOldCheckpointOrTheNew) {
  for (const bool is_private : {false, true}) {
    for (const bool loses_reply : {false, true}) {
      expect_old_or_new_at_every_operation({.is_private = is_private, .loses_reply = loses_reply});
    }
  }
}

TEST(Overwrite, ASaveThatReturnedSurvivesAPowerCut) {
  MemoryStore store;
  ASSERT_TRUE(succeeded(save_model({&store, &store}, rows_and_bias(2), 1)));
  store.cut_power(MemoryStore::Loss::Vanish);
  EXPECT_EQ(load_model({&store}, rows_and_bias(1)), "version 1");
}

TEST(Overwrite, ASaveThatFailsBeforeItsCommitTakesItsDataBack) {
  MemoryStore store;
  ASSERT_TRUE(succeeded(save_model({&store, &store}, rows_and_bias(2), 1)));
  const auto before = store.files();
  FaultyStore shortening(store, {.shortens_data = true});
  EXPECT_TRUE(
      all_say(save_model({&store, &shortening}, rows_and_bias(2), 2), {"rank 1", "storage kept"}));
  EXPECT_EQ(store.files(), before);
}

TEST(Overwrite, DeletesOnlyWhatShardkeepWrote) {
  MemoryStore store;
  ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 1)));
  const std::string old = indexed_save(store);
  const std::vector<std::string> others{"notes.txt", "__0_0.distcp", manifest_name(old) + ".bak",
                                        data_directory(old) + "/mine.distcp", "data.csv/0.distcp"};
  for (const std::string& name : others) store.put(name, "precious");
  ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 2)));
  for (const std::string& name : others) EXPECT_EQ(store.contents(name), "precious");
  EXPECT_EQ(store.files(data_directory(old)).size(), 1);
}

TEST(Overwrite, WinsOverACheckpointFromAHostWhoseClockRanAhead) {
  MemoryStore store;
  store.put(data_file_name(make_save_id("", std::chrono::years(300), 1), 0), "left over");
  ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 1)));
  ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 2)));
  EXPECT_EQ(load_model({&store}, rows_and_bias(1)), "version 2");
  expect_only_one_checkpoint(store);
}

/// A view of `store` on which another job saves `version` just before operation number `moment`.
FaultyStore overtaken_at(int moment, std::atomic<int>& count, MemoryStore& store, int version) {
  const auto overtake = [=, &count, &store](const Operation& /*operation*/) {
    if (count++ != moment) return;
    EXPECT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), version)));
  };
  return {store, {.before = overtake}};
}

TEST(TwoJobs, OneThatRunsAtAnyPointOfTheOtherLeavesOneWholeCheckpoint) {
  std::map<std::string, int> results;
  for (int moment = 0; !results.contains("done"); ++moment) {
    MemoryStore store;
    ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 1)));
    std::atomic<int> count = 0;
    FaultyStore overtaken = overtaken_at(moment, count, store, 3);
    const Outcome outcome = save_model({&overtaken, &overtaken}, rows_and_bias(2), 2);
    const std::string loaded = load_model({&store}, rows_and_bias(1));
    if (!succeeded(outcome)) {
      EXPECT_TRUE(all_fail_with(outcome, {.code = ErrorCode::Conflict})) << moment;
      EXPECT_EQ(loaded, "version 3");
    }
    EXPECT_EQ(manifest_name(indexed_save(store)), store.files("manifest.").back()) << moment;
    ++results[count <= moment ? "done" : loaded + (succeeded(outcome) ? "" : ", said so")];
  }
  EXPECT_GT(results["version 2"], 0);           // the other job was simply first
  EXPECT_GT(results["version 3"], 0);           // this one was
  EXPECT_GT(results["version 3, said so"], 0);  // this one lost
  EXPECT_EQ(results.size(), 4) << testing::PrintToString(results);
}

TEST(TwoJobs, RacingFreelyLeaveTheCheckpointOfOneThatSucceeded) {
  for (int race = 0; race < 100; ++race) {
    MemoryStore store;
    auto other_job = std::async([&] { return save_model({&store, &store}, rows_and_bias(2), 2); });
    const std::vector<Outcome> outcomes{save_model({&store, &store}, rows_and_bias(2), 1),
                                        other_job.get()};
    const std::string loaded = load_model({&store}, rows_and_bias(1));
    ASSERT_TRUE(loaded == "version 1" || loaded == "version 2") << loaded;
    EXPECT_TRUE(succeeded(outcomes[loaded == "version 1" ? 0 : 1]));
    EXPECT_EQ(manifest_name(indexed_save(store)), store.files("manifest.").back());
  }
}

TEST(Reader, OvertakenAtAnyPointGetsOneCheckpointOrIsToldWhy) {
  std::map<std::string, int> results;
  for (int moment = 0; !results.contains("done"); ++moment) {
    MemoryStore store;
    ASSERT_TRUE(succeeded(save_model({&store}, rows_and_bias(1), 1)));
    std::atomic<int> count = 0;
    FaultyStore reader = overtaken_at(moment, count, store, 2);
    const std::string loaded = load_model({&reader}, rows_and_bias(1));
    const bool is_told = all_say({loaded}, {"a newer save"});
    const std::string result = is_told ? "told" : loaded;
    ++results[count <= moment ? "done" : result];
  }
  EXPECT_GT(results["told"], 0);
  EXPECT_GT(results["version 2"], 0);
  results.erase("version 1");
  EXPECT_EQ(results.size(), 3) << testing::PrintToString(results);
}

TEST(StaleView, BothRanksLoadEachNewCheckpointStraightAfterItsSave) {
  for (const int stale_rank : {0, 1}) {
    MemoryStore bucket;
    FaultyStore fresh(bucket, {});
    FaultyStore stale(bucket, {.caches = true});
    Stores mounts{&fresh, &fresh};
    mounts[stale_rank] = &stale;
    // A job looks for a checkpoint to resume from, and so has its absence cached.
    EXPECT_TRUE(
        all_fail_with(try_load_model(mounts, rows_and_bias(2)), {.code = ErrorCode::NoCheckpoint}));
    EXPECT_EQ(open_if_present(stale, kDcpIndexName), nullptr);
    for (int version = 1; version <= 3; ++version) {
      ASSERT_TRUE(succeeded(save_model(mounts, rows_and_bias(2), version)));
      ASSERT_EQ(open_if_present(stale, kDcpIndexName), nullptr);
      EXPECT_EQ(load_model(mounts, rows_and_bias(2)), concat("version ", version));
    }
  }
}

TEST(SharedDirectory, IsCommittedToByOneHostAndListedByEach) {
  MemoryStore bucket;
  std::map<std::string, std::atomic<int>> counts;
  for (const char* verb : {"list", "replace"}) counts[verb] = 0;
  const FaultyStore::Faults counting{.before = [&](const Operation& operation) {
    if (const auto count = counts.find(operation.verb); count != counts.end()) ++count->second;
  }};
  FaultyStore first(bucket, counting);
  FaultyStore second(bucket, counting);
  const Stores ranks{&first, &first, &first, &first, &second, &second, &second, &second};
  ASSERT_TRUE(succeeded(save_model(ranks, rows_and_bias(8), 1)));
  EXPECT_EQ(counts["replace"], 1);
  EXPECT_EQ(counts["list"], 6);  // each host before and after, and rank 0 around the commit
}

}  // namespace
}  // namespace shardkeep::test
