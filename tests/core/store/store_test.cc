// The contract of Store, on the stores that need no server, and the wrappers of a Store.
#include "store/store_contract.h"
#include "store/subdirectory.h"
#include "support/faulty_mount.h"
#include "support/faulty_store.h"
#include "support/job.h"
#include "support/memory_store.h"

namespace shardkeep::test {
namespace {

const std::vector<std::string> kNothing;

TEST(StoreContract, HoldsOnADisk) {
  const Scratch scratch;
  EXPECT_EQ(check_contract(*make_directory_store(scratch.path() / "not/there/yet")), kNothing);
}

TEST(StoreContract, HoldsForTheTestsOwnStores) {
  MemoryStore memory;
  EXPECT_EQ(check_contract(memory), kNothing);
  MemoryStore below;
  FaultyStore faulty(below, {});
  EXPECT_EQ(check_contract(faulty), kNothing);
}

TEST(StoreContract, HoldsUnderTheRulesOfMounts) {
  using Rules = FaultyMount::Rules;
  for (const Rules& rules : {Rules::mountpoint(), Rules::nfs(),
                             Rules{.kind = Mount::Kind::OtherFuse, .is_bucket = true}}) {
    const Scratch scratch;
    EXPECT_EQ(check_contract(FaultyMount(scratch.path(), rules).store()), kNothing);
  }
}

TEST(StoreContract, IsBrokenByAStoreThatCaches) {
  MemoryStore memory;
  FaultyStore caching(memory, {.caches = true});
  EXPECT_TRUE(all_say({check_contract(caching).at(0)}, {"written in parts", "its name"}));
}

TEST(StoreContract, HoldsForASubdirectory) {
  const Scratch scratch;
  const auto parent = make_directory_store(scratch.path());
  Subdirectory step(*parent, "step-1");
  EXPECT_EQ(check_contract(step), kNothing);
  EXPECT_EQ(parent->list(""), std::vector<std::string>{"step-1"});
}

TEST(ForwardingStore, AlsoPassesOnTheMethodsThatHaveADefault) {
  struct Stalled final : ForwardingStore {
    using ForwardingStore::ForwardingStore;
    std::string stall_reason() override { return "stalled"; }
  };
  const Scratch scratch;
  const auto disk = make_directory_store(scratch.path());
  Stalled stalled(*disk);
  Subdirectory step(stalled, "step-1");
  step.make_directory("");
  write_file(step, "a", bytes_of("text"));
  step.rename("a", "b");
  step.set_mode("b", 0600);
  std::filesystem::create_symlink("b", step.path_of("link"));

  EXPECT_EQ(disk->mode("step-1/b"), 0600);
  EXPECT_EQ(step.mode("b"), 0600);
  EXPECT_TRUE(step.is_link("link"));
  EXPECT_TRUE(step.traits().can_rename);
  EXPECT_EQ(step.stall_reason(), "stalled");
}

TEST(DirectoryStore, AFailureHasItsCodeAndTheFileAsItsPath) {
  const Scratch scratch;
  const auto store = make_directory_store(scratch.path());
  store->make_directory("folder");
  write_file(*store, "file", bytes_of("text"));
  const auto expect = [&](ErrorCode code, const std::string& name, const auto& work) {
    EXPECT_TRUE(all_fail_with(error_of(work), {.code = code, .path = store->path_of(name)}));
  };
  expect(ErrorCode::FileNotFound, "absent", [&] { store->open("absent"); });
  expect(ErrorCode::AlreadyExists, "file", [&] { store->create("file", {}); });
  expect(ErrorCode::NotADirectory, "file", [&] { store->list("file"); });
  expect(ErrorCode::Damaged, "file", [&] { read_range(*store->open("file"), 0, 5); });
  expect(ErrorCode::StorageFailed, "folder", [&] { store->remove("folder"); });
}

}  // namespace
}  // namespace shardkeep::test
