// How a file is cut for a multipart upload.
#include "store/parts.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace shardkeep::test {
namespace {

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
    for (const std::int64_t memory : {1, 20 << 20, 64 << 20, 1 << 30}) {
      expect_fit({.bytes = bytes, .memory = memory});
    }
  }
}

TEST(Parts, FillEveryBatchWhereTheBudgetIsJustEnough) {
  const Parts parts =
      Parts::of({.bytes = (256 * limits::kMiB) + 9000, .memory = 64 * limits::kMiB});
  EXPECT_EQ(parts.batch, limits::kPartsAtOnce);
  EXPECT_EQ(parts.count % parts.batch, 0);
}

}  // namespace
}  // namespace shardkeep::test
