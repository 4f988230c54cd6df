// The refusal of input that is past a limit.
#include "base/budget.h"

#include "support/job.h"

namespace shardkeep::test {
namespace {

TEST(Budget, AllowsItsLimitAndRefusesMoreAsUnsupported) {
  Budget budget(10, "apples");
  budget.spend(4);
  budget.spend(6);
  EXPECT_TRUE(all_fail_with(error_of([&] { budget.spend(1); }), {.code = ErrorCode::Unsupported},
                            {"10 apples"}));
}

}  // namespace
}  // namespace shardkeep::test
