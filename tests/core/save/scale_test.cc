// What keeps a large job from being quadratic. Bytes and requests are counted, and nothing is
// timed.
#include <algorithm>
#include <deque>
#include <map>

#include "formats/native/manifest_json.h"
#include "save/plan/gathered_state.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

/// Hosts that each have a view of a directory, and count what they ask of it.
class Hosts {
 public:
  void add(Store& directory, int ranks) {
    views_.emplace_back(directory,
                        FaultyStore::Faults{.before = [this](const Operation& operation) {
                          const std::scoped_lock lock(mutex_);
                          if (operation.name.starts_with("data.")) ++on_data[operation.verb];
                          if (operation.name.starts_with("manifest."))
                            ++on_manifest[operation.verb];
                        }});
    stores.insert(stores.end(), ranks, &views_.back());
  }

  Stores stores;
  std::map<std::string, int> on_data;
  std::map<std::string, int> on_manifest;

 private:
  std::mutex mutex_;
  std::deque<FaultyStore> views_;
};

constexpr int kRanks = 128;

/// With tiny_cuts(), each of kRanks on a host of its own writes 8 files: more than a listing's
/// page.
Model many_files() { return {Tensor::sharded("w", {kRanks * 8, 64}, kRanks)}; }

TEST(Description, IsMostlySharedAlthoughEachRankHasAKeyOfItsOwn) {
  std::vector<DedupGather::Parts> descriptions;
  for (int rank = 0; rank < 16; ++rank) {
    Model model;
    for (int i = 0; i < 2000; ++i) model.push_back(Tensor::sharded(concat("layer", i), {16}, 16));
    model[700] = Tensor::replicated(concat("loader", rank), {1}, 16);
    descriptions.push_back(describe(RankState(model, rank).state(), Fingerprints(2000), 16));
  }
  const auto bytes_in = [](const DedupGather::Parts& parts) { return wire::encode(parts).size(); };
  EXPECT_LT(bytes_in(DedupGather::of(descriptions).parts), 2 * bytes_in(descriptions.front()));
}

TEST(Sections, JoinIntoEachRanksTreeInItsOrder) {
  MemoryStore store;
  const auto model_of = [](int rank) {
    Model model;
    for (int i = 0; i < 300; ++i) {
      if (i % 50 != 49 || i / 50 % 3 == rank)
        model.push_back(Tensor::replicated(concat("t", i), {2}, 3));
    }
    return model;
  };
  ASSERT_TRUE(succeeded(run_call(3, [&](Session& session) {
    RankState mine(model_of(session.rank()), session.rank());
    mine.fill(1);
    Save(session, store, mine.state(), &mine, {}).write_and_commit();
  })));
  const Manifest manifest = decode_manifest(store.contents(store.files("manifest.").at(0)));
  ASSERT_EQ(manifest.nodes.size(), 301);
  const Model first = model_of(0);
  for (std::size_t i = 0; i < first.size(); ++i)
    EXPECT_EQ(manifest.nodes[i + 1].key.text, first[i].name);
  for (const Node& node : manifest.nodes) {
    const int number = node.parent == kNone ? 0 : std::stoi(node.key.text.substr(1));
    EXPECT_EQ(manifest.holder_sets[node.holders],
              (number % 50 == 49 ? Ranks{number / 50 % 3} : Ranks{0, 1, 2}));
  }
}

TEST(ManyHosts, DoNotEachListASharedDirectoryOfManyFiles) {
  MemoryStore shared;
  Hosts hosts;
  for (int host = 0; host < kRanks; ++host) hosts.add(shared, 1);
  ASSERT_TRUE(succeeded(save_model(hosts.stores, many_files(), 1)));
  ASSERT_GT(shared.files("data.").size(), limits::kListingPage);
  hosts.on_data.clear();
  EXPECT_EQ(load_model(hosts.stores, many_files()), "version 1");
  EXPECT_EQ(hosts.on_data["list"], 1);

  shared.remove(shared.files("data.").at(5));
  EXPECT_TRUE(all_fail_with(try_load_model(hosts.stores, many_files()),
                            {.code = ErrorCode::FileLost, .key = "w"}));
}

TEST(ManyHosts, DoNotEachLookForEveryFileInTheirPrivateDirectories) {
  std::deque<MemoryStore> directories(kRanks);
  Hosts hosts;
  for (MemoryStore& directory : directories) hosts.add(directory, 1);
  ASSERT_TRUE(succeeded(save_model(hosts.stores, many_files(), 1)));
  hosts.on_data.clear();
  std::ranges::reverse(hosts.stores);
  EXPECT_EQ(load_model(hosts.stores, many_files()), "version 1");
  EXPECT_LT(hosts.on_data["open"], kRanks * 150);
}

TEST(ManyHosts, FindAHostThatSeesAnotherDirectoryThanAllTheRest) {
  MemoryStore shared;
  MemoryStore apart;
  Hosts hosts;
  for (int host = 0; host < kRanks; ++host) hosts.add(host == 3 ? apart : shared, 1);
  ASSERT_TRUE(succeeded(save_model(hosts.stores, many_files(), 1)));
  std::swap(hosts.stores[3], hosts.stores[4]);
  EXPECT_EQ(load_model(hosts.stores, many_files()), "version 1");
}

TEST(ManyRanks, ReadALargeManifestThemselves) {
  MemoryStore shared;
  Hosts hosts;
  hosts.add(shared, 32);
  const Model model{Tensor::sharded(std::string(limits::kBroadcastBytes / 32, 'w'), {32}, 32)};
  ASSERT_TRUE(succeeded(save_model(hosts.stores, model, 1)));
  hosts.on_manifest.clear();
  EXPECT_EQ(load_model(hosts.stores, model), "version 1");
  EXPECT_EQ(hosts.on_manifest["read"], 32);
}

TEST(ManyRanks, FindTheirSmallReplicatedTensorsInOneFile) {
  MemoryStore store;
  Model model;
  for (int i = 0; i < 100; ++i) model.push_back(Tensor::replicated(concat("step", i), {}, 32));
  ASSERT_TRUE(succeeded(save_model(Stores(32, &store), model, 1, {})));
  EXPECT_EQ(store.files("data.").size(), 1);
  EXPECT_EQ(load_model(Stores(32, &store), model), "version 1");
}

}  // namespace
}  // namespace shardkeep::test
