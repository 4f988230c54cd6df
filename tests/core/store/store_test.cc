// The contract of Store, on those that need no server. The Python tests run it on the others.
#include "store/contract.h"
#include "store/parts.h"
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

void expect_fit(const FilePlan& plan) {
  const auto [count, bytes, batch] = Parts::of(plan);
  EXPECT_LE(count, 10'000);
  EXPECT_GE(count * bytes, plan.bytes);
  EXPECT_LT(count * bytes, plan.bytes + count);
  EXPECT_TRUE(count == 1 || (bytes >= 5 * limits::kMiB && bytes <= 5 * limits::kGiB));
  const std::int64_t needed = std::max(16 * limits::kMiB, 2 * ceil_div(plan.bytes, 10'000));
  EXPECT_LE((count == 1 ? 1 : 2) * batch * bytes, std::max(plan.memory + 1, needed)) << plan.bytes;
}

TEST(Parts, FitTheStoresLimitsAndTheBudgetAtAnySize) {
  for (std::int64_t bytes = 1; bytes < 5000 * limits::kGiB; bytes += (bytes / 7) + 1) {
    for (const std::int64_t memory : {1, 20 << 20, 64 << 20, 1 << 30}) expect_fit({bytes, memory});
  }
}

}  // namespace
}  // namespace shardkeep::test
