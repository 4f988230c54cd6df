// Replicas that differ between ranks, and second copies of files.
#include <deque>

#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

/// Rank N saves version `versions[N]` of the model, and must be warned that 'w' differs.
void save_versions(Store& store, const Model& model, const std::vector<int>& versions) {
  ASSERT_TRUE(succeeded(run_call(static_cast<int>(versions.size()), [&](Session& session) {
    RankState mine(model, session.rank());
    mine.fill(versions[session.rank()]);
    Save(session, store, mine.state(), &mine, {}).write_and_commit();
    EXPECT_TRUE(all_say(session.take_warnings(), {"'w'", "differ"}));
  })));
}

void expect_versions(Store& store, const Model& model, const std::vector<int>& versions) {
  EXPECT_TRUE(succeeded(run_call(static_cast<int>(versions.size()), [&](Session& session) {
    RankState mine(model, session.rank());
    load_into(session, store, mine);
    EXPECT_TRUE(mine.holds(versions[session.rank()])) << "rank " << session.rank();
  })));
}

TEST(Replicas, EachVersionReturnsToItsRanksFromTheHostOrADevice) {
  for (const bool is_on_device : {false, true}) {
    Model model{Tensor::replicated("w", {300'000}, 3)};
    model.front().is_on_device = is_on_device;
    MemoryStore store;
    save_versions(store, model, {1, 2, 1});
    expect_versions(store, model, {1, 2, 1});
    // On another number of ranks, nothing tells which version each should get.
    EXPECT_TRUE(all_fail_with(try_load_model({&store, &store}, model),
                              {.code = ErrorCode::Mismatch, .key = "w"}, {"ranks 0, 2", "rank 1"}));
  }
}

TEST(Replicas, ShardsThatDifferAreNotBlended) {
  const Box top{{0}, {4}};
  const Box bottom{{4}, {4}};
  const Model model{
      {.name = "w", .dtype = "int32", .shape = {8}, .boxes = {{top}, {bottom}, {top}, {bottom}}}};
  MemoryStore store;
  save_versions(store, model, {1, 1, 2, 2});
  expect_versions(store, model, {1, 1, 2, 2});
  EXPECT_EQ(load_model({&store}, {Tensor::replicated("w", {8}, 1)}), "version 1");
}

TEST(SecondCopy, GoesToAnotherPhysicalMachineAndNotToAContainerBesideIt) {
  // A host's name, and its kernel's boot id.
  const std::vector<std::string> machines{"a/X", "b/X", "c/Y", "d/Y"};
  const Model model{Tensor::sharded("w", {8, 3}, 4)};
  std::deque<MemoryStore> disks(machines.size());
  ASSERT_TRUE(succeeded(run_call(4, [&](Session& session) {
    RankState mine(model, session.rank());
    mine.fill(1);
    const SaveOptions options{.copies = 2, .machine = machines[session.rank()]};
    Save(session, disks[session.rank()], mine.state(), &mine, options).write_and_commit();
    EXPECT_TRUE(session.take_warnings().empty());
  })));
  const Model on_two{Tensor::sharded("w", {8, 3}, 2)};
  EXPECT_EQ(load_model({&disks[0], &disks[1]}, on_two), "version 1");
  EXPECT_EQ(load_model({&disks[2], &disks[3]}, on_two), "version 1");
}

}  // namespace
}  // namespace shardkeep::test
