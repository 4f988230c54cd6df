// The system's clocks and random numbers.
#include "base/clock.h"

#include <random>
#include <thread>

namespace shardkeep {

Clock::Duration Clock::now() {
  return std::chrono::duration_cast<Duration>(std::chrono::steady_clock::now().time_since_epoch());
}

Clock::Duration Clock::unix_time() {
  return std::chrono::duration_cast<Duration>(std::chrono::system_clock::now().time_since_epoch());
}

void Clock::sleep(Duration duration) { std::this_thread::sleep_for(duration); }

std::uint64_t Clock::random() {
  // No generator is kept: forked ranks would share its state.
  std::random_device device("/dev/urandom");
  return (std::uint64_t{device()} << 32U) | device();
}

Clock& Clock::system() {
  static Clock clock;
  return clock;
}

}  // namespace shardkeep
