// The edges of the limits. test_limits.py goes past each one, under a cap on memory and time.
#include "base/limits.h"

#include "base/wire.h"
#include "formats/file_kind.h"
#include "formats/json_bounds.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/zip.h"
#include "formats/zstd.h"
#include "manifest/tree_budget.h"
#include "refusal.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

using namespace std::string_literals;

testing::AssertionResult is_past_limit(const std::string& limit,
                                       const std::function<void()>& work) {
  return is_refused({.code = ErrorCode::Unsupported}, limit, work);
}

TEST(Limits, BracketsWithinJsonStringsAreNoNesting) {
  const std::string deepest(limits::kJsonNesting, '[');
  EXPECT_NO_THROW(bounded_json(deepest + R"("[\"[\\"][)"));
  EXPECT_TRUE(is_past_limit("64 levels", [&] { bounded_json(deepest + R"("]\\"[)"); }));
}

TEST(Limits, TheItemsOfAListMayComeInAnyOrder) {
  TreeBudget budget;
  const auto add_list = [&](int parent, std::int64_t index) {
    budget.add({.parent = parent, .key = Key::of(index), .kind = NodeKind::List});
  };
  add_list(kNone, 0);
  for (const std::int64_t index : {limits::kListHoles - 1, std::int64_t{0}}) {
    EXPECT_NO_THROW(add_list(0, index));
  }
  EXPECT_NO_THROW(add_list(1, 2));
  EXPECT_TRUE(is_past_limit("missing items", [&] { add_list(2, 1); }));
}

TEST(Limits, AnItemThatHadToBeMeasuredFirstComesOutWhole) {
  constexpr std::int64_t kBlock = 128 * limits::kKiB;
  constexpr std::int64_t kBlocks = (limits::kUnmeasuredBytes / kBlock) + 2;
  std::string frame = "\x28\xB5\x2F\xFD\x00\x58"s;
  std::string expected;
  for (std::uint32_t block = 1; block <= kBlocks; ++block) {
    const std::uint32_t repeated_byte = (kBlock * 8) + 2 + (block == kBlocks ? 1 : 0);
    append_as<std::uint32_t>(frame, repeated_byte + (block << 24U));
    expected.append(kBlock, frame.back());
  }
  EXPECT_TRUE(decompress_zstd(frame, 0) == expected);
}

TEST(Limits, TheEntriesOfAZipMayNotOverlap) {
  std::string zip = frame_value(std::string(1000, 'x'));
  const std::size_t second = zip.rfind("PK\1\2");
  zip.replace(second + 16, 12, zip.substr(zip.find("PK\1\2") + 16, 12));  // checksum and sizes
  store_as<std::uint32_t>(&zip[second + 42], 0);                          // the place
  EXPECT_TRUE(is_refused({.code = ErrorCode::Damaged}, "directory", [&] { verify_zip(zip); }));
}

TEST(Limits, ANumberInAMessageMustFitItsType) {
  EXPECT_EQ(wire::decode<int>(wire::encode(-1)), -1);
  const auto is_malformed = [](auto decode) { return all_say(error_of(decode), {"malformed"}); };
  EXPECT_TRUE(is_malformed([] { wire::decode<int>(wire::encode(limits::kTensorBytes)); }));
  EXPECT_TRUE(is_malformed([] { wire::decode<bool>("\2"); }));
  EXPECT_TRUE(is_malformed([] { wire::decode<std::uint64_t>(std::string(9, '\xFF') + "\2"); }));
}

TEST(Limits, OnlyNamesThatLeadOutsideAreRefused) {
  for (const char* name : {"a", "a/b", "..a", "a..", "./a", "100%", "a\\b", "%2e"}) {
    EXPECT_NO_THROW(require_name_within(name)) << name;
  }
  for (const std::string& name : {""s, ".."s, "/a"s, "a/.."s, "..\\a"s, ".%2E%2fa"s, "a\0"s}) {
    EXPECT_TRUE(is_refused({.code = ErrorCode::Unsupported}, "outside", [&] {
      require_name_within(name);
    })) << name;
  }
}

TEST(Limits, ASaveCommitsNoManifestThatALoadWouldRefuse) {
  MemoryStore store;
  ASSERT_TRUE(succeeded(save_model({&store}, {Tensor::sharded("w", {2}, 1)}, 1)));
  const std::vector<std::string> before = store.files();
  RankState rank({Tensor::sharded("w", {2}, 1)}, 0);
  std::vector<Node>& nodes = rank.state().nodes;
  for (int parent = 0; nodes.size() < 3 * limits::kNesting;
       parent = static_cast<int>(nodes.size()) - 1) {
    nodes.push_back({.parent = parent, .key = Key::of("k")});
  }
  const Outcome outcome = run_call(1, [&](Session& session) {
    Save(session, store, rank.state(), nullptr, tiny_cuts()).write_and_commit();
  });
  EXPECT_TRUE(all_say(outcome, {"200 levels of nesting"}));
  EXPECT_EQ(store.files(), before);
}

}  // namespace
}  // namespace shardkeep::test
