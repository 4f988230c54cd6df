// How long requests to an object store are repeated, on a clock that makes an hour take no time.
#include "store/requests.h"

#include "support/faulty_mount.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

using namespace std::chrono_literals;

Requests::Attempt failing(ErrorCode code, int& attempts) {
  return [code, &attempts](const Poll& /*poll*/) {
    ++attempts;
    throw Error("busy", code);
  };
}

TEST(Requests, AreRepeatedEverMoreSlowlyUntilTheDeadline) {
  InstantClock clock;
  Requests requests(clock);
  const PollScope deadline([&] {
    if (clock.now() > 1h) fail(ErrorCode::TimedOut, "timed out, ", requests.stall_reason());
  });
  int attempts = 0;
  EXPECT_TRUE(all_say(error_of([&] {
                        requests.repeat({.verb = "list", .path = "x"},
                                        failing(ErrorCode::Transient, attempts));
                      }),
                      {"timed out, trying for 3600 s to list x (last, busy)"}));
  EXPECT_GT(attempts, 3600 / 8);
  EXPECT_LT(attempts, (3600 / 4) + 10);
  EXPECT_EQ(requests.stall_reason(), "");
}

TEST(Requests, EndSoonForARefusalAnUnknownAddressOrLimitedPatience) {
  InstantClock clock;
  Requests requests(clock);
  int attempts = 0;
  const auto error_with = [&](ErrorCode code, std::optional<Clock::Duration> patience) {
    return error_of([&] {
      requests.repeat({.verb = "list", .path = "x", .patience = patience}, failing(code, attempts));
    });
  };
  EXPECT_TRUE(all_fail_with(error_with(ErrorCode::StorageFailed, {}),
                            {.code = ErrorCode::StorageFailed, .path = "x"},
                            {"cannot list x: busy"}));
  EXPECT_EQ(attempts, 1);
  EXPECT_TRUE(
      all_fail_with(error_with(ErrorCode::Unreachable, {}), {.code = ErrorCode::Unreachable}));
  EXPECT_TRUE(all_fail_with(error_with(ErrorCode::Transient, 2s), {.code = ErrorCode::Transient}));
  EXPECT_GT(attempts, 10);
  EXPECT_LT(clock.now(), 11s);
}

TEST(Requests, AStalledOneIsSentAgainWithMoreTimeSoThatASlowLinkGetsThrough) {
  InstantClock clock;
  int attempts = 0;
  Requests(clock).repeat({.verb = "read", .path = "x"}, [&](const Poll& poll) {
    ++attempts;
    for (int second = 0; second < 30; ++second) {
      clock.sleep(1s);
      poll();
    }
  });
  EXPECT_EQ(attempts, 3);
}

}  // namespace
}  // namespace shardkeep::test
