// Whatever happens while a manager saves and prunes, the newest listed step loads.
#include <deque>

#include "engine/catalog.h"
#include "foreign/xla_marker.h"
#include "store/subdirectory.h"
#include "support/faulty_mount.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

using Numbers = std::vector<std::int64_t>;

Model rows_on(std::size_t ranks) {
  return {Tensor::sharded("rows", {9, 8}, static_cast<int>(ranks))};
}

/// Saves version `step` as that step, with two copies, and keeps only it.
Outcome save_step(const Stores& roots, int step, StepStyle style) {
  std::deque<Subdirectory> directories;
  for (Store* root : roots) directories.emplace_back(*root, step_name(style, step));
  return run_call(static_cast<int>(roots.size()), [&](Session& session) {
    Catalog catalog(style, {.last = 1});
    catalog.scan(session, *roots[session.rank()]);
    RankState mine(rows_on(roots.size()), session.rank());
    mine.fill(step);
    const SaveOptions options{.copies = 2, .label = StepLabel{step}};
    const SaveResult saved =
        Save(session, directories[session.rank()], mine.state(), &mine, options).write_and_commit();
    catalog.settle(session, *roots[session.rank()], step, saved);
  });
}

/// The listed steps, all of which must load.
Numbers loadable_steps(const Stores& roots, StepStyle style) {
  Numbers steps;
  EXPECT_TRUE(succeeded(run_call(static_cast<int>(roots.size()), [&](Session& session) {
    Catalog catalog(style, {});
    catalog.scan(session, *roots[session.rank()]);
    if (session.rank() == 0) steps = catalog.steps();
  })));
  for (const std::int64_t step : steps) {
    std::deque<Subdirectory> directories;
    Stores stores;
    for (Store* root : roots)
      stores.push_back(&directories.emplace_back(*root, step_name(style, step)));
    EXPECT_EQ(load_model(stores, rows_on(roots.size())), concat("version ", step));
  }
  return steps;
}

/// Two hosts keep step 1, and crash at operation number `fatal` of step 2. Returns the steps that
/// are then listed, or nothing if there are fewer operations.
Numbers crash_at(int fatal, StepStyle style) {
  const std::deque<Scratch> points(2);
  FaultyMount first(points[0].path(), {});  // without rules, it only spares the tests the syncs
  FaultyMount second(points[1].path(), {});
  const Stores real{&first.store(), &second.store()};
  EXPECT_TRUE(succeeded(save_step(real, 1, style)));
  std::atomic<int> count = 0;
  const FaultyStore::Faults faults{.before = [&](const Operation& /*operation*/) {
    if (count++ >= fatal) fail("the storage broke");
  }};
  FaultyStore failing_first(*real[0], faults);
  FaultyStore failing_second(*real[1], faults);
  const bool has_returned = succeeded(save_step({&failing_first, &failing_second}, 2, style));
  if (count <= fatal) return {};

  Numbers steps = loadable_steps(real, style);
  EXPECT_TRUE(!steps.empty() && (!has_returned || steps.back() == 2)) << fatal;
  for (Store* survivor : real) EXPECT_FALSE(loadable_steps({survivor}, style).empty()) << fatal;
  EXPECT_TRUE(succeeded(save_step(real, 3, style)));
  for (Store* root : real) EXPECT_EQ(root->list(""), Outcome{step_name(style, 3)}) << fatal;
  return steps;
}

TEST(Manager, AManifestThatLandsAfterItsStepWasPrunedIsPrunedAgain) {
  for (const StepStyle style : {StepStyle::Own, StepStyle::Xla}) {
    MemoryStore root;
    Catalog catalog(style, {.last = 1});
    const auto save = [&](int step) {
      Subdirectory directory(root, step_name(style, step));
      return succeeded(run_call(1, [&](Session& session) {
        RankState mine(rows_on(1), 0);
        mine.fill(step);
        catalog.require_no_rival(session, root, step);
        Save saving(session, directory, mine.state(), &mine, {.label = StepLabel{step}});
        catalog.settle(session, root, step, saving.write_and_commit());
      }));
    };
    ASSERT_TRUE(save(1));
    const std::string name = root.files(step_name(style, 1) + "/manifest.").at(0);
    const std::string manifest = root.contents(name);
    ASSERT_TRUE(save(2));
    root.make_directory(step_name(style, 1));
    root.put(name, manifest);
    EXPECT_TRUE(save(3));
    EXPECT_EQ(loadable_steps({&root}, style), Numbers{3});
  }
}

TEST(Manager, ACrashAtAnyOperationLeavesAStepThatLoadsEvenWithoutOneHost) {
  for (const StepStyle style : {StepStyle::Own, StepStyle::Xla}) {
    std::set<Numbers> outcomes;
    for (int fatal = 0; !outcomes.contains({}); ++fatal) outcomes.insert(crash_at(fatal, style));
    EXPECT_EQ(outcomes, (std::set<Numbers>{{}, {1}, {1, 2}, {2}}));
  }
}

TEST(Retention, ByTimeSparesTheStepJustSavedWhateverTheClockSays) {
  using enum Step::Kind;
  const std::vector<Step> steps{
      {1, Managed, {}, "a"}, {2, Managed, {}, "c"}, {3, Managed, {}, "b"}};
  EXPECT_EQ(choose_expired(steps, 1, {.last = 2, .by_time = true}), Numbers{3});
  EXPECT_EQ(choose_expired(steps, 2, {.last = 1}), Numbers{1});
}

TEST(XlaMarker, IsReadBackAndEveryCutOfItIsRefused) {
  const XlaMarker marker = XlaMarker::at(1'000'000'000'000, std::chrono::years(56));
  const std::string bytes = marker.encode();
  const XlaMarker read = XlaMarker::decode(bytes).value_or(XlaMarker{});
  EXPECT_EQ(std::tie(read.step, read.time), std::tie(marker.step, marker.time));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(XlaMarker::decode(bytes.substr(0, size)));
  }
}

}  // namespace
}  // namespace shardkeep::test
