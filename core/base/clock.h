#pragma once

#include <chrono>
#include <cstdint>

namespace shardkeep {

/// Time and chance: what a simulation replaces, beside Store and Group, to replay a run.
class Clock {
 public:
  using Duration = std::chrono::microseconds;

  virtual ~Clock() = default;

  /// Time since an arbitrary start. Never goes back.
  virtual Duration now();
  virtual Duration unix_time();
  virtual void sleep(Duration duration);
  virtual std::uint64_t random();

  static Clock& system();
};

}  // namespace shardkeep
