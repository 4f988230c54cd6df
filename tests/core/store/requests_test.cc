// How long requests to an object store are repeated, on a clock that makes an hour take no time.
#include "store/requests.h"

#include "support/faulty_mount.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

using namespace std::chrono_literals;

Requests::Attempt failing(ErrorCode cause, int& attempts) {
  return [cause, &attempts](const Poll& /*poll*/) {
    ++attempts;
    throw Error("busy", cause);
  };
}

TEST(Requests, AreRepeatedEverMoreSlowlyUntilTheDeadline) {
  InstantClock clock;
  Requests requests(clock);
  const PollScope deadline([&] {
    if (clock.now() > 1h) fail("timed out, ", requests.stall_reason());
  });
  int attempts = 0;
  EXPECT_TRUE(all_say(
      error_of([&] { requests.repeat({"list x"}, failing(ErrorCode::Transient, attempts)); }),
      {"timed out, trying for 3600 s to list x (last, busy)"}));
  EXPECT_GT(attempts, 3600 / 8);
  EXPECT_LT(attempts, (3600 / 4) + 10);
  EXPECT_EQ(requests.stall_reason(), "");
}

TEST(Requests, EndSoonForARefusalAnUnknownAddressOrLimitedPatience) {
  InstantClock clock;
  Requests requests(clock);
  int attempts = 0;
  const auto error_with = [&](ErrorCode cause, std::optional<Clock::Duration> patience) {
    return error_of([&] { requests.repeat({"list x", 0, patience}, failing(cause, attempts)); });
  };
  EXPECT_TRUE(all_say(error_with(ErrorCode::Other, {}), {"cannot list x: busy"}));
  EXPECT_EQ(attempts, 1);
  EXPECT_TRUE(all_say(error_with(ErrorCode::Unreachable, {}), {"busy"}));
  EXPECT_TRUE(all_say(error_with(ErrorCode::Transient, 2s), {"busy"}));
  EXPECT_GT(attempts, 10);
  EXPECT_LT(clock.now(), 11s);
}

TEST(Requests, AStalledOneIsSentAgainWithMoreTimeSoThatASlowLinkGetsThrough) {
  InstantClock clock;
  int attempts = 0;
  Requests(clock).repeat({"read x"}, [&](const Poll& poll) {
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
