// The contract of Store, on every implementation.
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>

#include "base/clock.h"
#include "base/error.h"
#include "store/posix_store.h"
#include "support/faulty_store.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

using Names = std::vector<std::string>;

class StoreContract : public testing::TestWithParam<std::string> {
 protected:
  void TearDown() override { std::filesystem::remove_all(scratch_); }

  Store& store() {
    if (GetParam() == "posix") return *posix_;
    return GetParam() == "memory" ? static_cast<Store&>(memory_) : faulty_;
  }

  Names sorted_list(const std::string& directory) {
    Names names = store().list(directory).value_or(Names{"(missing)"});
    std::ranges::sort(names);
    return names;
  }

  static Cause cause_of(const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      return error.cause();
    }
    return Cause::Other;
  }

 private:
  std::string scratch_ = testing::TempDir() + to_hex(Clock::system().random(), 16);
  std::unique_ptr<Store> posix_ = make_posix_store(scratch_ + "/not/there/yet");
  MemoryStore memory_;
  FaultyStore faulty_{memory_, {}};
};

TEST_P(StoreContract, AMissingDirectoryDiffersFromAnEmptyOne) {
  EXPECT_EQ(store().list(""), std::nullopt);
  EXPECT_EQ(store().identity(), "");
  store().make_directory("");
  store().make_directory("");
  EXPECT_EQ(sorted_list(""), Names{});
  EXPECT_NE(store().identity(), "");
}

TEST_P(StoreContract, AFileIsWrittenInPartsAndReadInRanges) {
  store().make_directory("d");
  const auto writer = store().create("d/f");
  writer->append(bytes_of("abc"));
  writer->append(bytes_of("defg"));
  writer->close();
  EXPECT_EQ(sorted_list(""), Names{"d"});
  EXPECT_EQ(sorted_list("d"), Names{"f"});

  const auto reader = store().open("d/f");
  std::string part(3, ' ');
  reader->read(2, mutable_bytes_of(part));
  EXPECT_EQ(part, "cde");
  EXPECT_EQ(reader->size(), 7);
  EXPECT_EQ(cause_of([&] { reader->read(5, mutable_bytes_of(part)); }), Cause::Damaged);
}

TEST_P(StoreContract, CreateNeverOverwritesAndReplaceDoes) {
  store().make_directory("");
  EXPECT_EQ(cause_of([&] { store().open("f"); }), Cause::NotFound);
  store().replace("f", "scratch1", bytes_of("one"));
  EXPECT_EQ(cause_of([&] { write_file(store(), "f", bytes_of("two")); }), Cause::AlreadyExists);
  EXPECT_EQ(read_file(store(), "f", 100), "one");
  store().replace("f", "scratch2", bytes_of("three"));
  EXPECT_EQ(read_file(store(), "f", 100), "three");
  EXPECT_EQ(sorted_list(""), Names{"f"});
}

TEST_P(StoreContract, RemovalSparesADirectoryThatHoldsAnything) {
  store().make_directory("d");
  write_file(store(), "d/f", bytes_of("x"));
  store().remove_directory("d");
  EXPECT_EQ(sorted_list("d"), Names{"f"});
  for (int twice = 0; twice < 2; ++twice) {
    store().remove("d/f");
    store().remove_directory("d");
  }
  EXPECT_EQ(sorted_list(""), Names{});
}

INSTANTIATE_TEST_SUITE_P(All, StoreContract, testing::Values("posix", "memory", "faulty"),
                         [](const auto& kind) { return kind.param; });

}  // namespace
}  // namespace shardkeep::test
