// Damage gives an error that names it, and never wrong data.
#include <algorithm>
#include <deque>

#include "base/crc32.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "manifest/file_names.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"
#include "support/sample.h"

namespace shardkeep::test {
namespace {

Model model_on(int ranks) { return {Tensor::sharded("weight", {4, 6}, ranks)}; }

/// A checkpoint of one tensor in two data files, for a test to harm.
class Damage : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(succeeded(save_model({&store_, &store_}, model_on(2), 1)));
    ASSERT_EQ(data().size(), 2);
  }

  MemoryStore& store() { return store_; }
  std::vector<std::string> data() { return store_.files("data."); }
  std::string manifest() { return store_.files("manifest.").at(0); }
  std::string load() { return load_model({&store_}, model_on(1)); }
  Outcome try_load() { return try_load_model({&store_}, model_on(1)); }
  /// What a load is to report of damage to this data file.
  ErrorDetails damage_in(const std::string& name) {
    return {.code = ErrorCode::Damaged, .key = "weight", .path = store_.path_of(name)};
  }

  /// Edits the manifest, and gives it a checksum that fits.
  void forge(const std::string& from, const std::string& to) {
    std::string body = store_.contents(manifest()).substr(20);
    ASSERT_NE(body.find(from), std::string::npos) << from << " is not in " << body;
    body.replace(body.find(from), from.size(), to);
    store_.put(manifest(),
               concat(R"({"crc32":")", to_hex(crc32(bytes_of(body)), 8), R"(",)", body));
  }

 private:
  MemoryStore store_;
};

TEST_F(Damage, AFlippedBitInAnyElementOrIndexNamesTheFileAndTheKey) {
  const std::string name = data().back();
  const std::string intact = store().contents(name);
  int caught = 0;
  for (std::size_t at = 0; at < intact.size(); ++at) {
    std::string damaged = intact;
    damaged[at] = static_cast<char>(damaged[at] ^ 4);
    store().put(name, damaged);
    if (load() == "version 1") continue;  // the framing, which only stock readers use
    ASSERT_TRUE(all_fail_with(try_load(), damage_in(name), {name, "'weight'"})) << at;
    ++caught;
  }
  EXPECT_EQ(caught, 48 + 8 + 24 + (2 * 4));  // the elements; the index's header, record and CRCs
}

TEST_F(Damage, AFileOfAnyOtherLengthNamesTheFileAndTheKey) {
  const std::string name = data().back();
  const std::string intact = store().contents(name);
  for (std::size_t size = 0; size < intact.size(); size += 7) {
    store().put(name, intact.substr(0, size));
    ASSERT_TRUE(all_fail_with(try_load(), damage_in(name), {"truncated"}));
  }
  store().put(name, intact + "x");
  EXPECT_TRUE(all_fail_with(try_load(), damage_in(name)));
}

TEST_F(Damage, SwappedFilesOfOneSizeNameTheFileAndTheKey) {
  const std::string first = store().contents(data()[0]);
  const std::string second = store().contents(data()[1]);
  ASSERT_EQ(first.size(), second.size());
  store().put(data()[0], second);
  store().put(data()[1], first);
  EXPECT_TRUE(all_fail_with(try_load(), damage_in(data()[0]), {"another file"}));
}

TEST_F(Damage, AMissingFileIsNamedAndNoRankChangesATensor) {
  const std::string name = data().back();
  store().remove(name);
  std::deque<RankState> targets;
  for (int rank = 0; rank < 2; ++rank) targets.emplace_back(model_on(2), rank).fill(3);
  const Outcome outcome =
      run_call(2, [&](Session& session) { load_into(session, store(), targets[session.rank()]); });
  EXPECT_TRUE(all_fail_with(
      outcome,
      {.code = ErrorCode::FileLost, .key = "weight", .rank = 1, .path = store().path_of(name)},
      {name, "written by rank 1"}));
  for (const RankState& target : targets) EXPECT_TRUE(target.holds(3));
}

TEST_F(Damage, ADamagedManifestIsNeverPassedOverForAnOlderOne) {
  FaultyStore undeleting(store(), {.before = [](const Operation& operation) {
                           if (operation.verb == "remove")
                             fail(ErrorCode::StorageFailed, "deleting is not allowed");
                         }});
  ASSERT_TRUE(succeeded(save_model({&undeleting}, model_on(1), 2)));
  ASSERT_EQ(store().files("manifest.").size(), 2);
  const std::string name = store().files("manifest.").back();
  const ErrorDetails damage{.code = ErrorCode::Damaged, .path = store().path_of(name)};
  const std::string intact = store().contents(name);
  for (std::size_t at = 0; at < intact.size(); ++at) {
    std::string damaged = intact;
    damaged[at] = static_cast<char>(damaged[at] ^ 1);
    store().put(name, damaged);
    ASSERT_TRUE(all_fail_with(try_load(), damage, {name})) << at;
  }
  store().remove(name);
  EXPECT_TRUE(all_fail_with(try_load(), damage, {name}));
}

TEST_F(Damage, DcpsIndexIsNotNeeded) {
  store().put(kDcpIndexName, "garbage");
  EXPECT_EQ(load(), "version 1");
  store().remove(kDcpIndexName);
  EXPECT_EQ(load(), "version 1");
}

TEST_F(Damage, AFormatFromTheFutureSaysToUpgrade) {
  forge(R"("format":1)", R"("format":2)");
  EXPECT_TRUE(all_fail_with(try_load(), {.code = ErrorCode::Unsupported}, {"format 2", "upgrade"}));
}

TEST_F(Damage, AnUnknownRequiredFeatureSaysToUpgrade) {
  forge(R"("required_features":[])", R"("novelty":1,"required_features":[])");
  EXPECT_EQ(load(), "version 1");
  forge(R"("required_features":[])", R"("required_features":["novelty"])");
  EXPECT_TRUE(all_fail_with(try_load(), {.code = ErrorCode::Unsupported}, {"novelty", "upgrade"}));
}

TEST_F(Damage, AManifestThatIsWholeButWrongIsRefused) {
  const std::string intact = store().contents(manifest());
  const std::vector<std::pair<std::string, std::string>> edits{
      {R"("cuts":[[0,2],[0]])", R"("cuts":[[1,2],[0]])"},
      {R"("cuts":[[0,2],[0]])", R"("cuts":[[0,9],[0]])"},
      {R"("cuts":[[0,2],[0]])", R"("cuts":[[[0,0,99999999999]],[0]])"},
      {R"("cuts":[[0,2],[0]])", R"("boxes":[[[0,0],[1,6]],[[2,0],[2,6]]])"},
      {R"("shape":[4,6])", R"("shape":[4000000000000,6000000000000])"},
      {R"("cuts":[[0,2],[0]],)", ""},
      {R"("layout":[0])", R"("layout":[1])"},
      {R"("array":[-1,0])", R"("array":[-1,-1])"},
      {R"("parent":[-1,0])", R"("parent":[-1,1])"},
      {R"("parent":[-1,0])", R"("parent":[-1,-1])"},
      {R"("parent":[-1,0])", R"("parent":[-1])"},
      {R"("mapping")", R"("list")"},
      {R"("tensor")", R"("value")"},
      {R"("tensor")", R"("per_rank")"},
      {R"("rotation_length":[1])", R"("rotation_length":[2])"},
      {R"("dcp_names":[])", R"("dcp_names":[[0,"root"]])"},
      {R"("opaque":[])", R"("opaque":[[0,[1]]])"},
      {R"("world_size":2)", R"("world_size":1)"},
      {R"("block_bytes":32)", R"("block_bytes":0)"},
      {R"("id":")", R"("id":"../)"},
      {R"("stream":[)", R"("stream":[[],)"},
      {R"("size":[)", R"("size":[1,)"},
      {R"("index_crc":[)", R"("index_crc":[[0,0,60000000],)"},
      {R"("groups":[)", R"("groups":[{"first":[1],"shift":1,"count":2},)"},
      {R"("nodes":{)", R"("nodes":[)"},
  };
  for (const auto& [from, to] : edits) {
    store().put(manifest(), intact);
    forge(from, to);
    EXPECT_TRUE(all_fail_with(try_load(), {.code = ErrorCode::Damaged}, {"the manifest"})) << to;
  }
}

/// Changes each byte of a checkpoint with some of everything, and cuts each file at each length.
class EveryByte : public testing::Test {
 protected:
  /// How many bytes were tried, and how many of the changes and of the cuts a load has refused.
  struct Refusals {
    std::int64_t bytes = 0;
    std::int64_t changed = 0;
    std::int64_t cut = 0;
  };

  void SetUp() override {
    save_sample(store_, 2);
    expected_ = read_everything(store_);
    manifest_ = decode_manifest(store_.contents(store_.files("manifest.").at(0)));
  }

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Harms each byte of the files whose names begin with `prefix`, in turn.
  Refusals damage(const std::string& prefix) {
    Refusals refusals;
    for (const std::string& name : store_.files(prefix)) {
      const std::string intact = store_.contents(name);
      for (std::size_t at = 0; at < intact.size(); ++at, ++refusals.bytes) {
        SCOPED_TRACE(concat(name, " at ", at));
        std::string changed = intact;
        changed[at] = static_cast<char>(changed[at] ^ (1U << (at % 8)));
        refusals.changed += is_refused(name, changed) ? 1 : 0;
        refusals.cut += is_refused(name, intact.substr(0, at)) ? 1 : 0;
      }
      store_.put(name, intact);
    }
    RecordProperty("bytes", concat(refusals.bytes));
    RecordProperty("changes_refused", concat(refusals.changed));
    RecordProperty("cuts_refused", concat(refusals.cut));
    return refusals;
  }

 private:
  /// Wrong data fails the test, and so does anything thrown but an Error.
  bool is_refused(const std::string& name, const std::string& contents) {
    store_.put(name, contents);
    return !succeeds([&] { EXPECT_TRUE(read_everything(store_) == expected_); });
  }

  MemoryStore store_;
  std::string expected_;
  Manifest manifest_;
};

TEST_F(EveryByte, OfTheManifestIsChecked) {
  const Refusals refusals = damage("manifest.");
  EXPECT_GT(refusals.bytes, 1000);
  EXPECT_EQ(refusals.changed, refusals.bytes);
  EXPECT_EQ(refusals.cut, refusals.bytes);
}

TEST_F(EveryByte, OfTheDataFilesIsCheckedUnlessNoLoadReturnsIt) {
  ASSERT_GT(manifest().files.size(), 2);
  std::int64_t used = 0;
  for (const DataFile& file : manifest().files) used += file.size - file.index_offset;
  manifest().for_each_piece([&](PieceId id) { used += manifest().piece_bytes(id); });
  // Of the value that differed between the ranks, one rank gets only one version.
  const auto& nodes = manifest().nodes;
  const auto differs = std::ranges::find(nodes, NodeKind::Differs, &Node::kind);
  used -= manifest().piece_bytes({differs[2].array, 0});

  const Refusals refusals = damage("data.");
  EXPECT_EQ(refusals.changed, used);
  EXPECT_EQ(refusals.cut, refusals.bytes);
}

TEST_F(EveryByte, OfDcpsIndexIsHarmlessUnlessItComesToNameALaterSave) {
  const Refusals refusals = damage(kDcpIndexName);
  EXPECT_GT(refusals.changed, 0);
  EXPECT_LE(refusals.changed, std::ssize(manifest().id));
  EXPECT_EQ(refusals.cut, 0);
}

TEST(LostHost, TheErrorListsWhatIsLost) {
  std::deque<MemoryStore> hosts(3);
  const Model model = model_on(2);
  ASSERT_TRUE(succeeded(save_model({&hosts[0], &hosts[1]}, model, 1)));
  EXPECT_TRUE(all_fail_with(try_load_model({&hosts[2], &hosts[1]}, model),
                            {.code = ErrorCode::FileLost, .key = "weight"},
                            {"0.distcp (written by rank 0)", "'weight'"}));
}

}  // namespace
}  // namespace shardkeep::test
