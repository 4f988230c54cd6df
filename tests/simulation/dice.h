#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/clock.h"

namespace shardkeep::simulation {

using Time = Clock::Duration;

/// SplitMix64. The standard distributions differ between libraries, so a seed would not travel.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  }

  int below(std::int64_t bound) { return static_cast<int>(bits() % bound); }
  Time below(Time bound) { return Time(bits() % bound.count()); }
  bool one_in(int chances) { return below(chances) == 0; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

  /// Dice whose use does not disturb these.
  Dice split() { return Dice(bits()); }

 private:
  std::uint64_t state_;
};

}  // namespace shardkeep::simulation
