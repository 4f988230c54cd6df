// Planning: what a save refuses, how its plan grows, and the check of what was written.
#include <numeric>

#include "formats/dcp/flat_names.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "save/plan/assign_writers.h"
#include "save/plan/coverage_check.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

/// The error of a save of `tensor` on two ranks, which must leave the old checkpoint as it was.
Outcome refusal_of(const std::function<Tensor(int rank)>& tensor_on) {
  MemoryStore store;
  EXPECT_TRUE(succeeded(save_model({&store}, {Tensor::replicated("old", {3}, 1)}, 1)));
  const auto files = store.files();
  Outcome outcome = run_call(2, [&](Session& session) {
    RankState mine({tensor_on(session.rank())}, session.rank());
    mine.fill(2);
    Save(session, store, mine.state(), &mine, tiny_cuts()).write_and_commit();
  });
  EXPECT_EQ(store.files(), files);
  return outcome;
}

ErrorDetails mismatch_of_w() { return {.code = ErrorCode::Mismatch, .key = "w"}; }

auto with_boxes(const std::vector<Box>& first, const std::vector<Box>& second) {
  return [=](int /*rank*/) {
    return Tensor{.name = "w", .dtype = "int32", .shape = {8}, .boxes = {first, second}};
  };
}

TEST(Save, RefusesAGap) {
  EXPECT_TRUE(all_fail_with(refusal_of(with_boxes({{{0}, {3}}}, {{{4}, {4}}})), mismatch_of_w(),
                            {"gap", "[3:4]"}));
  EXPECT_TRUE(all_fail_with(refusal_of(with_boxes({}, {})), mismatch_of_w(), {"gap", "[0:8]"}));
}

TEST(Save, RefusesAnOverlap) {
  EXPECT_TRUE(all_fail_with(refusal_of(with_boxes({{{0}, {5}}}, {{{4}, {4}}})), mismatch_of_w(),
                            {"overlap at [4:5]", "[0:5] on rank 0", "[4:8] on rank 1"}));
}

TEST(Save, RefusesAShardOutsideItsTensor) {
  EXPECT_TRUE(all_fail_with(refusal_of(with_boxes({{{0}, {5}}}, {{{5}, {5}}})),
                            {.code = ErrorCode::Usage, .key = "w", .rank = 1}, {"padding"}));
}

TEST(Save, RefusesRanksThatDisagreeOnAShapeOrADtype) {
  const auto longer = [](int rank) { return Tensor::replicated("w", {3 + rank}, 2); };
  EXPECT_TRUE(all_fail_with(refusal_of(longer), mismatch_of_w(), {"(3,)", "(4,)"}));
  const auto narrower = [](int rank) {
    Tensor tensor = Tensor::replicated("w", {3}, 2);
    if (rank == 1) tensor.dtype = "int16";
    return tensor;
  };
  EXPECT_TRUE(all_fail_with(refusal_of(narrower), mismatch_of_w(), {"int32", "int16"}));
}

/// The plan for `tensors` tensors, each cut into a row for every `replicas` ranks.
Manifest plan_rows(int ranks, int tensors, int replicas) {
  const int rows = ranks / replicas;
  std::vector<DedupGather::Parts> descriptions;
  Model model(tensors, Tensor{.name = "", .dtype = "float32", .shape = {rows, 64}, .boxes = {}});
  for (int rank = 0; rank < ranks; ++rank) {
    for (int i = 0; i < tensors; ++i) {
      model[i].name = concat("t", i);
      model[i].boxes = {{Box{{rank % rows, 0}, {1, 64}}}};
    }
    descriptions.push_back(describe(RankState(model, 0).state(), Fingerprints(tensors), ranks));
  }
  Manifest manifest = merge_states(GatheredState::of(DedupGather::of(descriptions)), {}).manifest;
  manifest.id = "000000000000000001-000000000000";
  std::vector<int> hosts(ranks);
  std::iota(hosts.begin(), hosts.end(), 0);
  assign_dcp_names(manifest);
  assign_writers(manifest, hosts, {});
  return manifest;
}

TEST(Plan, TheManifestGrowsWithTensorsPlusRanks) {
  const auto size = [](int ranks, int tensors) {
    return encode_manifest(plan_rows(ranks, tensors, 4)).size();
  };
  EXPECT_LT(size(256, 200), size(256, 4) + size(4, 200) + 1000);
}

TEST(Plan, ReplicasOfShardsShareTheWriting) {
  const Manifest manifest = plan_rows(16, 40, 4);
  std::vector<int> pieces(16);
  manifest.for_each_piece([&](PieceId id) { ++pieces[manifest.stream_of(id).rank]; });
  EXPECT_EQ(pieces, std::vector<int>(16, 10));
}

TEST(CoverageCheck, JudgesWhatWasWrittenAndNotWhatWasPlanned) {
  const Manifest manifest = plan_rows(2, 2, 1);
  const auto placed = place_items(manifest);
  const auto check_after = [&](const std::function<void(std::vector<WrittenFile>&)>& change) {
    std::vector<WrittenFile> written{{.number = 0, .size = 9, .items = placed[0]},
                                     {.number = 1, .size = 9, .items = placed[1]}};
    change(written);
    return error_of([&] {
      std::vector<FileReceipt> receipts;
      std::vector<PieceId> pieces;
      for (const WrittenFile& file : written) {
        receipts.push_back(FileReceipt::of(manifest, file));
        for (const Item& item : file.items) pieces.push_back(item.id);
      }
      if (!piece_sums_agree(manifest, receipts)) fail_for_piece_sum(manifest, pieces);
      complete_files(manifest, placed, receipts);
    });
  };
  EXPECT_TRUE(succeeded(check_after([](auto& /*files*/) {})));
  EXPECT_TRUE(all_say(check_after([](auto& files) { files[1].items.pop_back(); }),
                      {"[1:2, 0:64] of 't1' was not written"}));
  EXPECT_TRUE(
      all_say(check_after([](auto& files) { files.pop_back(); }), {"'t0' was not written"}));
  EXPECT_TRUE(all_say(check_after([](auto& files) { files[0].items.push_back(files[1].items[0]); }),
                      {"'t0' was written twice"}));
  // As many pieces as there should be, and of the right arrays and numbers.
  EXPECT_TRUE(all_say(check_after([](auto& files) {
                        std::swap(files[0].items[0].id.piece, files[1].items[1].id.piece);
                      }),
                      {"[0:1, 0:64] of 't0' was not written"}));
  EXPECT_TRUE(
      all_say(check_after([](auto& files) { ++files[0].items[1].offset; }), {"not laid out"}));
}

TEST(DcpIndex, NamesItsSaveAndBecomesAStubWhenTooLarge) {
  const Manifest manifest = plan_rows(4, 5, 1);
  const std::string full = build_dcp_index(manifest, 20).pickle;
  const std::string stub = build_dcp_index(manifest, 19).pickle;
  for (const std::string& index : {full, stub}) {
    EXPECT_EQ(dcp_index_owner(index.substr(0, kDcpIndexHeadBytes)), manifest.id);
    EXPECT_FALSE(is_stock_dcp_index(index));
  }
  EXPECT_TRUE(all_say({full}, {"storage_data"}));
  EXPECT_TRUE(all_say({stub}, {"too many pieces"}));
}

}  // namespace
}  // namespace shardkeep::test
