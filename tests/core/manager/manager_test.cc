// Whatever happens while a manager saves and prunes, the newest listed step loads.
#include "manager/manager.h"

#include <array>
#include <deque>
#include <thread>

#include "communication/thread_group.h"
#include "manager/step_directory.h"
#include "manager/xla_marker.h"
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

/// Saves version `step` of a model in the foreground, with two copies.
class RowsSave final : public SaveJob {
 public:
  RowsSave(const Group& group, int step) : mine_(rows_on(group.size()), group.rank()) {
    mine_.fill(step);
  }

  Planned plan(const std::shared_ptr<Session>& session, const std::shared_ptr<Store>& directory,
               const std::optional<Stability>& stability) override {
    save_ = std::make_unique<Save>(*session, *directory, mine_.state(), &mine_,
                                   SaveOptions{.stability = stability, .copies = 2});
    return {save_.get()};
  }
  void take_snapshot() override { FAIL(); }
  void launch(std::function<void()> /*work*/) override { FAIL(); }
  void finish_snapshot() override { FAIL(); }
  void end(const SaveOutcome& /*outcome*/) override { FAIL(); }
  void report() override { FAIL(); }
  bool take_unseen_failure() override { return false; }

 private:
  RankState mine_;
  std::unique_ptr<Save> save_;
};

void save_with(Manager& manager, const Group& group, int step) {
  manager.save(step, {.is_in_background = false}, std::make_shared<RowsSave>(group, step));
}

StoreOpener opener_of(Store& store) {
  return [&store](const std::string& name) { return std::make_shared<Subdirectory>(store, name); };
}

/// Runs `work` on a rank for each root, with a manager that keeps one step. With `locals`, each
/// rank has a local tier.
Outcome with_manager(const Stores& roots, StepStyle style,
                     const std::function<void(Manager&, const Group&)>& work,
                     const Stores& locals = {}) {
  const auto groups = make_thread_groups(static_cast<int>(roots.size()));
  return run_ranks(static_cast<int>(roots.size()), [&](int rank) {
    ManagerOptions options{.typed_root = "run",
                           .resolved_root = "run",
                           .open_store = opener_of(*roots[rank]),
                           .session = {std::chrono::seconds(60)},
                           .style = style,
                           .retention = {.last = 1},
                           .schedule = {.has_local_tier = !locals.empty()}};
    if (!locals.empty())
      options.local = LocalTier{.path = "/local", .open_store = opener_of(*locals[rank])};
    std::shared_ptr<Manager> manager;
    Session session(*groups[rank], {"open", "run", "run"}, options.session);
    session.run([&] { manager = std::make_shared<Manager>(session, *groups[rank], options); });
    work(*manager, *groups[rank]);
  });
}

Outcome save_step(const Stores& roots, int step, StepStyle style) {
  return with_manager(
      roots, style, [&](Manager& manager, const Group& group) { save_with(manager, group, step); });
}

/// The listed steps, all of which must load.
Numbers loadable_steps(const Stores& roots, StepStyle style) {
  Numbers steps;
  EXPECT_TRUE(succeeded(with_manager(roots, style, [&](Manager& manager, const Group& group) {
    if (group.rank() == 0) steps = manager.history(/*is_fresh=*/false).listed();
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
  FaultyStore sound_first(first.store(), {});
  FaultyStore sound_second(second.store(), {});
  const Stores real{&sound_first, &sound_second};
  EXPECT_TRUE(succeeded(save_step(real, 1, style)));
  std::atomic<int> count = 0;
  const FaultyStore::Faults faults{.before = [&](const Operation& /*operation*/) {
    if (count++ >= fatal) fail(ErrorCode::StorageFailed, "the storage broke");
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
  for (const StepStyle style : {StepStyle::Native, StepStyle::Xla}) {
    MemoryStore root;
    EXPECT_TRUE(succeeded(with_manager({&root}, style, [&](Manager& manager, const Group& group) {
      save_with(manager, group, 1);
      const std::string name = root.files(step_name(style, 1) + "/manifest.").at(0);
      const std::string manifest = root.contents(name);
      save_with(manager, group, 2);
      root.make_directory(step_name(style, 1));
      root.put(name, manifest);
      save_with(manager, group, 3);
    })));
    EXPECT_EQ(loadable_steps({&root}, style), Numbers{3});
  }
}

TEST(Manager, OnlyRank0LooksIntoTheStepsOfASharedRoot) {
  MemoryStore shared;
  EXPECT_TRUE(succeeded(save_step({&shared}, 1, StepStyle::Native)));
  std::array<int, 3> requests{};  // by host
  std::deque<FaultyStore> views;
  Stores roots;
  for (int& count : requests) {
    const auto count_in_steps = [&count](const Operation& operation) {
      count += operation.name.starts_with("step-") ? 1 : 0;
    };
    roots.push_back(&views.emplace_back(
        shared, FaultyStore::Faults{.before = count_in_steps, .traits = {.is_on_network = true}}));
  }
  EXPECT_TRUE(succeeded(with_manager(roots, StepStyle::Native, [](Manager& manager, const Group&) {
    manager.refresh();
    EXPECT_EQ(manager.history(/*is_fresh=*/false).latest(), 1);
  })));
  EXPECT_GT(requests[0], 0);
  EXPECT_EQ(requests[1] + requests[2], 0);
}

TEST(Manager, ACrashAtAnyOperationLeavesAStepThatLoadsEvenWithoutOneHost) {
  for (const StepStyle style : {StepStyle::Native, StepStyle::Xla}) {
    std::set<Numbers> outcomes;
    for (int fatal = 0; !outcomes.contains({}); ++fatal) outcomes.insert(crash_at(fatal, style));
    EXPECT_EQ(outcomes, (std::set<Numbers>{{}, {1}, {1, 2}, {2}}));
  }
}

// The simulation runs drains on fibers. This one has real threads, so that TSan can find a race.
TEST(Manager, DrainsBesideItsSavesWhileAnotherThreadReadsTheHistory) {
  constexpr int kLastStep = 20;
  const std::deque<Scratch> points(3);
  FaultyMount root(points[0].path(), {});  // without rules, it only spares the test the syncs
  FaultyMount first_local(points[1].path(), {});
  FaultyMount second_local(points[2].path(), {});
  const auto train = [&](Manager& manager, const Group& group) {
    const std::jthread watcher([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const History history = manager.history(/*is_fresh=*/false);
        EXPECT_LE(history.latest_in_root(), history.latest());
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    });
    for (int step = 1; step <= kLastStep; ++step) save_with(manager, group, step);
    manager.drain();
    EXPECT_EQ(manager.history(/*is_fresh=*/false).latest_in_root(), kLastStep);
  };
  const Stores roots{&root.store(), &root.store()};
  const Stores locals{&first_local.store(), &second_local.store()};
  EXPECT_TRUE(succeeded(with_manager(roots, StepStyle::Native, train, locals)));
  Subdirectory last(root.store(), step_name(StepStyle::Native, kLastStep));
  RankState loaded(rows_on(1), 0);
  EXPECT_TRUE(succeeded(run_call(1, [&](Session& session) { load_into(session, last, loaded); })));
  EXPECT_TRUE(loaded.holds(kLastStep));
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
