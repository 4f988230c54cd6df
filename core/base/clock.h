// The seam for time and random numbers.
#pragma once

#include <chrono>
#include <cstdint>

namespace shardkeep {

/// The source of time and random numbers. This class uses the system's. The simulation overrides
/// it, as it does Store and Group, so that a seed replays a run exactly.
class Clock {
 public:
  using Duration = std::chrono::microseconds;

  virtual ~Clock() = default;

  /// The time since an arbitrary start. It never goes back.
  virtual Duration now();
  /// The wall-clock time since 1970. It may jump, and may differ between hosts.
  virtual Duration unix_time();
  virtual void sleep(Duration duration);
  /// 64 random bits, which also differ between processes that were forked from one parent.
  virtual std::uint64_t random();

  static Clock& system();
};

}  // namespace shardkeep
