// The public C++ library, through its own headers alone.
#include <gtest/gtest.h>
#include <shardkeep/manager.h>
#include <shardkeep/shardkeep.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <future>
#include <mutex>
#include <numeric>

namespace {

using shardkeep::Rank;
using shardkeep::Tensor;
using shardkeep::Tensors;
using Errors = std::vector<std::string>;

class MapStore final : public shardkeep::KeyValueStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    if (value.size() > 3 << 20) throw std::length_error("too large");
    values_[key] = value;
  }
  std::optional<std::string> get(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  void erase(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    values_.erase(key);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

std::string error_of(const std::function<void()>& call) {
  try {
    call();
    return "";
  } catch (const shardkeep::CheckpointError& error) {
    return error.what();
  }
}

Errors on_all(const std::vector<Rank>& ranks, const std::function<void(const Rank&)>& work) {
  std::vector<std::future<std::string>> threads;
  threads.reserve(ranks.size());
  for (const Rank& rank : ranks) {
    threads.push_back(std::async(std::launch::async, error_of, [&] { work(rank); }));
  }
  Errors errors(ranks.size());
  std::ranges::transform(threads, errors.begin(), [](auto& thread) { return thread.get(); });
  return errors;
}

std::vector<float> ramp(std::int64_t size, std::int64_t start = 0) {
  std::vector<float> numbers(size);
  std::iota(numbers.begin(), numbers.end(), static_cast<float>(start));
  return numbers;
}

Tensor part_of(std::int64_t size, std::int64_t offset, std::vector<float>& part) {
  return {"float32", {size}, {{{offset}, {std::ssize(part)}, part.data()}}};
}

class Library : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "shardkeep-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    root = name;
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  std::filesystem::path root;
  std::vector<float> six = ramp(6);
};

TEST_F(Library, ListsAndLoadsSomeTensorsTransposedAndCast) {
  const Tensor grid{"float32", {2, 3}, {{{0, 0}, {2, 3}, six.data()}}};
  EXPECT_GE(shardkeep::save(root / "a b/", {{"m.grid", grid}, {"ü", part_of(6, 0, six)}}).bytes,
            48);
  const Tensors listed = shardkeep::list(root / "a b");
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed.at("m.grid").shape, grid.shape);
  EXPECT_EQ(listed.at("ü").dtype, "float32");

  std::vector<double> loaded(6, -1);
  const Tensors into{{"m.grid", {"float64", {2, 3}, {{{0, 0}, {2, 3}, loaded.data(), {8, 16}}}}}};
  EXPECT_TRUE(error_of([&] { shardkeep::load(root / "a b", into); }).ends_with("convert it"));
  EXPECT_EQ(loaded, std::vector<double>(6, -1));
  shardkeep::load(root / "a b", into, {}, {.cast = true});
  EXPECT_EQ(loaded, (std::vector<double>{0, 3, 1, 4, 2, 5}));
}

TEST_F(Library, RanksOnAKeyValueStoreFetchFromPrivateDirectories) {
  constexpr std::int64_t kHalf = 1'200'000;  // more than one value of the store holds
  const auto store = std::make_shared<MapStore>();
  const std::vector ranks{Rank(0, 2, store), Rank(1, 2, store)};
  // The one path that is another directory for each thread.
  const auto in_own_directory = [&](const Rank& rank) {
    ASSERT_EQ(::unshare(CLONE_FS), 0);
    std::filesystem::create_directory(root / std::to_string(rank.index()));
    std::filesystem::current_path(root / std::to_string(rank.index()));
  };
  const auto swap_halves = [&](const Rank& rank) {
    in_own_directory(rank);
    std::vector<float> half = ramp(kHalf, kHalf * rank.index());
    shardkeep::save("ckpt", {{"w", part_of(2 * kHalf, kHalf * rank.index(), half)}}, rank);
    const std::int64_t other = kHalf * (1 - rank.index());
    shardkeep::load("ckpt", {{"w", part_of(2 * kHalf, other, half)}}, rank);
    EXPECT_TRUE(half == ramp(kHalf, other));
  };
  EXPECT_EQ(on_all(ranks, swap_halves), Errors(2));
  EXPECT_NE(
      error_of([&] { shardkeep::load(root / "0/ckpt", {{"w", part_of(2 * kHalf, kHalf, six)}}); }),
      "");
}

TEST_F(Library, OneRanksMistakeIsThrownOnAllAndLosesNothing) {
  shardkeep::save(root, {{"w", part_of(6, 0, six)}});
  const std::vector<std::pair<Tensors, std::string>> mistakes{
      {{{"w", part_of(12, 7, six)}}, "'w': its shard of shape (6,) at (7,) does not fit"},
      {{{"w", part_of(12, 5, six)}}, "'w'"},
      {{{"w", {"float32", {12}, {}}}}, "'w'"},
      {{{"w", {"float", {12}, {}}}}, "'float' is no dtype"},
      {{{"w", {"float32", {-1}, {}}}}, "impossible"},
      {{{"w", {"float32", {12}, {{{6}, {6}, nullptr}}}}}, "null"},
      {{{"w", {"float32", {12}, {{{6}, {6}, six.data(), {4, 4}}}}}}, "a stride for each axis"},
      {{{"\xff", part_of(6, 0, six)}}, "UTF-8"},
  };
  const std::vector<Rank> ranks = Rank::for_threads(2);
  for (const auto& mistake : mistakes) {
    const Tensors right{{"w", part_of(12, 0, six)}};
    for (const std::string& error : on_all(ranks, [&](const Rank& rank) {
           shardkeep::save(root, rank.index() == 0 ? right : mistake.first, rank);
         })) {
      EXPECT_NE(error.find(mistake.second), std::string::npos) << error;
    }
  }
  EXPECT_EQ(shardkeep::list(root).at("w").shape.at(0), 6);
}

TEST_F(Library, BadArgumentsAreNamed) {
  const Tensors state{{"w", part_of(6, 0, six)}};
  shardkeep::save(root, state);
  const Tensors in_elements{{"w", {"float32", {6}, {{{0}, {6}, six.data(), {1}}}}}};
  const Tensors folded{{"w", {"float32", {2, 3}, {{{0, 0}, {2, 3}, six.data(), {4, 4}}}}}};
  const std::chrono::milliseconds brief(50);
  const std::vector<std::pair<std::function<void()>, std::string>> calls{
      {[&] { shardkeep::load(root, {{"w", state.at("w")}, {"v", {"int8", {0}, {}}}}); }, "lacks v"},
      {[&] { shardkeep::load(root, in_elements); }, "strides count bytes"},
      {[&] { shardkeep::save(root, in_elements); }, "strides count bytes"},
      {[&] { shardkeep::load(root, folded); }, "overlap"},
      {[&] { shardkeep::list(root / "absent"); }, "absent"},
      {[&] { shardkeep::save("gs://bucket/ckpt", state); }, "URL"},
      {[&] { shardkeep::save("", state); }, "empty"},
      {[&] { shardkeep::save(root, state, {}, {.memory = 0}); }, "memory"},
      {[&] { shardkeep::save(root, state, Rank::for_threads(2)[0], {brief}); }, "rank 1"},
      {[&] { Rank::for_threads(0); }, "not 0"},
      {[&] { const Rank rank(2, 2, std::make_shared<MapStore>()); }, "no rank 2"},
  };
  for (const auto& [call, phrase] : calls) {
    const std::string error = error_of(call);
    EXPECT_NE(error.find(phrase), std::string::npos) << phrase << ": " << error;
  }
}

TEST(LibraryOnStock, ReadsACheckpointOfStockDcp) {
  const std::string path = STOCK_CHECKPOINTS "/torch-2.13.0";
  Tensors all = shardkeep::list(path);
  ASSERT_FALSE(all.empty());
  for (auto& [name, tensor] : all) {
    if (tensor.dtype != "float32" || tensor.shape.size() != 2) continue;
    std::vector<float> loaded(tensor.shape[0] * tensor.shape[1], -7);
    tensor.shards.push_back({{0, 0}, tensor.shape, loaded.data()});
    shardkeep::load(path, {{name, tensor}});
    EXPECT_EQ(std::ranges::count(loaded, -7), 0) << name;
  }
}

TEST_F(Library, AManagerSavesInTheBackgroundAndARollbackLasts) {
  using Steps = std::vector<std::int64_t>;
  const auto store = std::make_shared<MapStore>();
  const Errors errors = on_all({Rank(0, 2, store), Rank(1, 2, store)}, [&](const Rank& rank) {
    std::vector<float> part(4);
    const Tensors state{{"w", part_of(8, std::int64_t{4} * rank.index(), part)}};
    const auto train = [&](shardkeep::CheckpointManager& manager, std::int64_t first,
                           std::int64_t last) {
      for (std::int64_t step = first; step <= last; ++step) {
        std::ranges::fill(part, static_cast<float>(step));
        EXPECT_EQ(manager.save(step, state, static_cast<double>(step)), step % 2 == 0);
      }
      std::ranges::fill(part, -1.0F);  // the pending save has its copy
      manager.wait();
    };
    {
      shardkeep::CheckpointManager manager(
          root, {.keep = 4, .best = shardkeep::RunOptions::Best::Highest, .every = 2}, rank);
      EXPECT_EQ(manager.restore(state, {.missing_ok = true}), std::nullopt);
      train(manager, 1, 10);
      manager.pin(4);
      EXPECT_EQ(manager.restore(state, {.step = 6}), 6);
      train(manager, 7, 7);
    }
    shardkeep::CheckpointManager manager(root, {.keep = 1, .every = 2}, rank);
    EXPECT_EQ(manager.restore(state), 6);
    EXPECT_EQ(part, std::vector(4, 6.0F));
    train(manager, 7, 8);
    EXPECT_EQ(manager.steps(), (Steps{4, 8, 10}));
    EXPECT_EQ(std::pair(manager.latest_step(), manager.best_step()),
              std::pair(std::optional(8L), std::optional(8L)));
    EXPECT_TRUE(manager.set_metric(4, 99));
    EXPECT_EQ(manager.best_step(), 4);
    EXPECT_NE(error_of([&] { manager.remove(4); }), "");
    manager.unpin(4);
    manager.remove(4);
    EXPECT_EQ(manager.steps(), (Steps{8, 10}));
    shardkeep::load(root, state, rank);
    EXPECT_EQ(part, std::vector(4, 8.0F));
    EXPECT_TRUE(manager.take_warnings().empty());
  });
  EXPECT_EQ(errors, Errors(2));
}

TEST_F(Library, AManagerTellsOfAFailureInTheBackgroundAtOnceAndAgainAtItsNextCall) {
  std::ofstream(root / "step-1") << "a file";
  std::promise<std::string> told;
  shardkeep::CheckpointManager manager(
      root, {.log_failure = [&](const std::string& text) { told.set_value(text); }});
  std::vector<float> part = ramp(4);
  EXPECT_TRUE(manager.save(1, {{"w", part_of(4, 0, part)}}));
  EXPECT_NE(told.get_future().get().find("step-1"), std::string::npos);
  EXPECT_NE(error_of([&] { manager.wait(); }).find("step-1"), std::string::npos);
}

}  // namespace
