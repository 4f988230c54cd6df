// The public C++ library, through its own headers alone.
#include <gtest/gtest.h>
#include <shardkeep/manager.h>
#include <shardkeep/shardkeep.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <future>
#include <mutex>
#include <numeric>
#include <regex>

namespace {

using shardkeep::CheckpointError;
using shardkeep::ErrorKind;
using shardkeep::Rank;
using shardkeep::Tensor;
using shardkeep::Tensors;
using Failure = std::optional<CheckpointError>;

/// A KeyValueStore in memory, with the documented limit on a value.
class MapStore final : public shardkeep::KeyValueStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    before_set();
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

  std::function<void()> before_set = [] {};

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

/// What `call` throws. No message may advise an option of Python's, such as `cast=True`.
Failure failure_of(const std::function<void()>& call) {
  try {
    call();
    return std::nullopt;
  } catch (const CheckpointError& error) {
    static const std::regex kPythonic(R"([a-z_]=|shardkeep\.[A-Za-z]|\bNone\b)");
    EXPECT_FALSE(std::regex_search(error.what(), kPythonic)) << error.what();
    return error;
  }
}

/// Runs `work` on a thread for each rank, and returns what each throws.
std::vector<Failure> on_all(const std::vector<Rank>& ranks,
                            const std::function<void(const Rank&)>& work) {
  std::vector<std::future<Failure>> threads;
  threads.reserve(ranks.size());
  for (const Rank& rank : ranks) {
    threads.push_back(std::async(std::launch::async, failure_of, [&] { work(rank); }));
  }
  std::vector<Failure> failures(ranks.size());
  std::ranges::transform(threads, failures.begin(), [](auto& thread) { return thread.get(); });
  return failures;
}

testing::AssertionResult none_failed(const std::vector<Failure>& failures) {
  for (const Failure& failure : failures) {
    if (failure) return testing::AssertionFailure() << failure->what();
  }
  return testing::AssertionSuccess();
}

/// The failure that a test expects. The rank and the path count only if they are set.
struct Expected {
  ErrorKind kind;
  std::string key = {};
  std::optional<int> rank = {};
  std::string path = {};
  /// Something that the message must name.
  std::string fact = {};
};

testing::AssertionResult is(const Failure& failure, const Expected& expected) {
  if (!failure) return testing::AssertionFailure() << "the call has succeeded";
  if (failure->kind() == expected.kind && failure->key() == expected.key &&
      (!expected.rank || failure->rank() == expected.rank) &&
      (expected.path.empty() || failure->path() == expected.path) &&
      std::string(failure->what()).find(expected.fact) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "kind " << static_cast<int>(failure->kind()) << ", key '"
                                     << failure->key() << "', rank " << failure->rank().value_or(-1)
                                     << ", path '" << failure->path() << "': " << failure->what();
}

std::vector<float> ramp(std::int64_t size, std::int64_t start = 0) {
  std::vector<float> numbers(size);
  std::iota(numbers.begin(), numbers.end(), static_cast<float>(start));
  return numbers;
}

Tensor floats(std::vector<std::int64_t> shape, shardkeep::Shard shard) {
  return {.dtype = "float32", .shape = std::move(shape), .shards = {std::move(shard)}};
}

/// A tensor of `size` elements, of which this rank holds `part` from `offset` on.
Tensor part_of(std::int64_t size, std::int64_t offset, std::vector<float>& part) {
  return floats({size}, {.offsets = {offset}, .sizes = {std::ssize(part)}, .data = part.data()});
}

class Library : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "shardkeep-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    root = std::filesystem::canonical(name);
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  std::filesystem::path root;
  std::vector<float> six = ramp(6);
};

TEST_F(Library, ListsAndLoadsSomeTensorsTransposedAndCast) {
  const Tensor grid = floats({2, 3}, {.offsets = {0, 0}, .sizes = {2, 3}, .data = six.data()});
  EXPECT_GE(shardkeep::save(root / "a b/", {{"m.grid", grid}, {"ü", part_of(6, 0, six)}}).bytes,
            48);
  const Tensors listed = shardkeep::list(root / "a b");
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed.at("m.grid").shape, grid.shape);
  EXPECT_EQ(listed.at("ü").dtype, "float32");

  std::vector<double> loaded(6, -1);
  const shardkeep::Shard transposed{
      .offsets = {0, 0}, .sizes = {2, 3}, .data = loaded.data(), .strides = {8, 16}};
  const Tensors into{{"m.grid", {.dtype = "float64", .shape = {2, 3}, .shards = {transposed}}}};
  EXPECT_TRUE(is(failure_of([&] { shardkeep::load(root / "a b", into); }),
                 {.kind = ErrorKind::Mismatch, .key = "m.grid", .fact = "Options::cast"}));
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
  EXPECT_TRUE(none_failed(on_all(ranks, swap_halves)));
  const Tensors other_half{{"w", part_of(2 * kHalf, kHalf, six)}};
  EXPECT_TRUE(is(failure_of([&] { shardkeep::load(root / "0/ckpt", other_half); }),
                 {.kind = ErrorKind::Damaged, .key = "w"}));
}

TEST_F(Library, OneRanksMistakeIsThrownOnAllAndLosesNothing) {
  shardkeep::save(root, {{"w", part_of(6, 0, six)}});
  const auto misuse = [&](const char* fact, const char* key = "w") {
    return Expected{.kind = ErrorKind::Usage, .key = key, .rank = 1, .path = root, .fact = fact};
  };
  const Expected misfit{.kind = ErrorKind::Mismatch, .key = "w", .path = root};
  const std::vector<std::pair<Tensors, Expected>> mistakes{
      {{{"w", part_of(12, 7, six)}}, misuse("(6,) at (7,)")},
      {{{"w", part_of(12, 5, six)}}, misfit},
      {{{"w", {.dtype = "float32", .shape = {12}}}}, misfit},
      {{{"w", {.dtype = "float", .shape = {12}}}}, misuse("'float'")},
      {{{"w", {.dtype = "float32", .shape = {-1}}}}, misuse("(-1,)")},
      {{{"w", floats({12}, {.offsets = {6}, .sizes = {6}})}}, misuse("null")},
      {{{"w", floats({12}, {.offsets = {6}, .sizes = {6}, .data = six.data(), .strides = {4, 4}})}},
       misuse("a stride for each axis")},
      {{{"\xff", part_of(6, 0, six)}}, misuse("UTF-8", "\xff")},
  };
  const std::vector<Rank> ranks = Rank::for_threads(2);
  for (const auto& mistake : mistakes) {
    const Tensors right{{"w", part_of(12, 0, six)}};
    for (const Failure& failure : on_all(ranks, [&](const Rank& rank) {
           shardkeep::save(root, rank.index() == 0 ? right : mistake.first, rank);
         })) {
      EXPECT_TRUE(is(failure, mistake.second));
    }
  }
  EXPECT_EQ(shardkeep::list(root).at("w").shape.at(0), 6);
}

TEST_F(Library, BadArgumentsAreErrorsOfUsage) {
  const Tensors state{{"w", part_of(6, 0, six)}};
  shardkeep::save(root, state);
  const Tensors in_elements{
      {"w", floats({6}, {.offsets = {0}, .sizes = {6}, .data = six.data(), .strides = {1}})}};
  const Tensors folded{
      {"w", floats({2, 3},
                   {.offsets = {0, 0}, .sizes = {2, 3}, .data = six.data(), .strides = {4, 4}})}};
  const auto expect_misuse = [](const std::function<void()>& call, const char* fact,
                                const char* key = "") {
    EXPECT_TRUE(is(failure_of(call), {.kind = ErrorKind::Usage, .key = key, .fact = fact})) << fact;
  };
  expect_misuse([&] { shardkeep::load(root, in_elements); }, "strides count bytes", "w");
  expect_misuse([&] { shardkeep::save(root, in_elements); }, "strides count bytes", "w");
  expect_misuse([&] { shardkeep::load(root, folded); }, "overlap", "w");
  expect_misuse([&] { shardkeep::save("gs://bucket/ckpt", state); }, "URL");
  expect_misuse([&] { shardkeep::save("", state); }, "empty");
  expect_misuse([&] { shardkeep::save(root, state, {}, {.memory = 0}); }, "memory");
  expect_misuse([&] { shardkeep::load(root, state, {}, {.timeout = {}}); }, "timeout");
  expect_misuse([&] { Rank::for_threads(0); }, "not 0");
  expect_misuse([&] { const Rank rank(2, 2, std::make_shared<MapStore>()); }, "no rank 2");
}

TEST_F(Library, FailuresHaveKindsAndAdviseTheLibrarysOwnOptions) {
  const std::filesystem::path path = root / "ckpt";
  const Tensors state{{"w", part_of(6, 0, six)}};
  const auto load = [&] { shardkeep::load(path, state); };
  EXPECT_TRUE(is(failure_of(load), {.kind = ErrorKind::NotFound, .path = path}));
  EXPECT_TRUE(
      is(failure_of([&] { shardkeep::list(path); }), {.kind = ErrorKind::NotFound, .path = path}));
  EXPECT_TRUE(is(failure_of([&] { shardkeep::CheckpointManager(root / "run", {}).restore(state); }),
                 {.kind = ErrorKind::NotFound, .fact = "RestoreOptions::missing_ok"}));

  const shardkeep::Options brief{.timeout = std::chrono::milliseconds(50)};
  EXPECT_TRUE(is(failure_of([&] { shardkeep::save(path, state, Rank::for_threads(2)[0], brief); }),
                 {.kind = ErrorKind::TimedOut, .rank = 1, .path = path, .fact = "a default Rank"}));

  shardkeep::save(path, state);
  EXPECT_TRUE(is(failure_of([&] {
                   shardkeep::load(path,
                                   {{"w", state.at("w")}, {"v", {.dtype = "int8", .shape = {0}}}});
                 }),
                 {.kind = ErrorKind::Mismatch, .key = "v", .fact = "list()"}));
  EXPECT_TRUE(is(failure_of([&] { shardkeep::load(path, {{"w", part_of(7, 0, six)}}); }),
                 {.kind = ErrorKind::Mismatch, .key = "w", .fact = "(7,)"}));
  for (const Failure& failure : on_all(Rank::for_threads(2), [&](const Rank& rank) {
         shardkeep::list(rank.index() == 0 ? path : root, rank);
       })) {
    EXPECT_TRUE(is(failure, {.kind = ErrorKind::Mismatch, .fact = "the same path"}));
  }

  std::ofstream(path / "model.safetensors") << "weights";
  EXPECT_TRUE(is(failure_of(load), {.kind = ErrorKind::Conflict, .fact = "a folder of its own"}));
  EXPECT_TRUE(is(failure_of([&] { shardkeep::save(path / "model.safetensors/below", state); }),
                 {.kind = ErrorKind::Storage}));
  std::filesystem::remove(path / "model.safetensors");

  std::filesystem::path file;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
    if (entry.path().extension() == ".distcp") file = entry.path();
  }
  const Expected damage{.kind = ErrorKind::Damaged, .key = "w", .rank = 0, .path = file};
  std::filesystem::resize_file(file, 5);
  EXPECT_TRUE(is(failure_of(load), damage));
  std::filesystem::remove(file);
  EXPECT_TRUE(is(failure_of(load), damage));
}

TEST_F(Library, ALoadOfARunChoosesAgainIfRetentionDeletesItsStep) {
  shardkeep::CheckpointManager trainer(root, {.keep = 1});
  std::int64_t step = 0;
  const auto save_next_step = [&] {
    std::vector<float> values = ramp(6, ++step);
    trainer.save(step, {{"w", part_of(6, 0, values)}}, /*metric=*/std::nullopt, /*force=*/true);
    trainer.wait();
  };
  save_next_step();
  // The run moves on at the load's first message, then at its second, and so on to its last.
  for (int moment = 1, messages = 1; moment <= messages; ++moment) {
    const auto store = std::make_shared<MapStore>();
    messages = 0;
    store->before_set = [&] {
      if (++messages == moment) save_next_step();
    };
    const std::int64_t first = step;
    const auto load = [&](const Rank& rank) {
      std::vector<float> values(6, -1);
      shardkeep::load(root, {{"w", part_of(6, 0, values)}}, rank);
      EXPECT_TRUE(values == ramp(6, first) || values == ramp(6, first + 1));
    };
    ASSERT_TRUE(none_failed(on_all({Rank(0, 2, store), Rank(1, 2, store)}, load))) << moment;
  }
  EXPECT_GT(step, 10);
}

TEST(LibraryOnStock, ReadsACheckpointOfStockDcp) {
  const std::string path = STOCK_CHECKPOINTS "/torch-2.13.0";
  Tensors all = shardkeep::list(path);
  ASSERT_FALSE(all.empty());
  for (auto& [name, tensor] : all) {
    if (tensor.dtype != "float32" || tensor.shape.size() != 2) continue;
    std::vector<float> loaded(tensor.shape[0] * tensor.shape[1], -7);
    tensor.shards.push_back({.offsets = {0, 0}, .sizes = tensor.shape, .data = loaded.data()});
    shardkeep::load(path, {{name, tensor}});
    EXPECT_EQ(std::ranges::count(loaded, -7), 0) << name;
  }
}

TEST_F(Library, AManagerSavesInTheBackgroundAndARollbackLasts) {
  using Steps = std::vector<std::int64_t>;
  const auto store = std::make_shared<MapStore>();
  const auto failures = on_all({Rank(0, 2, store), Rank(1, 2, store)}, [&](const Rank& rank) {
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
    EXPECT_TRUE(
        is(failure_of([&] { manager.remove(4); }), {.kind = ErrorKind::Conflict, .fact = "pin"}));
    manager.unpin(4);
    manager.remove(4);
    EXPECT_EQ(manager.steps(), (Steps{8, 10}));
    shardkeep::load(root, state, rank);
    EXPECT_EQ(part, std::vector(4, 8.0F));
    EXPECT_TRUE(manager.take_warnings().empty());
  });
  EXPECT_TRUE(none_failed(failures));
}

TEST_F(Library, AManagerTellsOfAFailureInTheBackgroundAtOnceAndAgainAtItsNextCall) {
  std::ofstream(root / "step-1") << "a file";
  std::promise<std::string> told;
  shardkeep::CheckpointManager manager(
      root, {.log_failure = [&](const std::string& text) { told.set_value(text); }});
  std::vector<float> part = ramp(4);
  EXPECT_TRUE(manager.save(1, {{"w", part_of(4, 0, part)}}));
  EXPECT_NE(told.get_future().get().find("step-1"), std::string::npos);
  EXPECT_TRUE(
      is(failure_of([&] { manager.wait(); }), {.kind = ErrorKind::Storage, .fact = "step-1"}));
}

}  // namespace
