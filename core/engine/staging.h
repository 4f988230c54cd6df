// Arrays on a device pass through host memory a few at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/workers.h"
#include "plan/state.h"

namespace shardkeep {

/// The adapter's side of that. It is called on the caller's thread, with arrays by their number.
class Stager {
 public:
  virtual ~Stager() = default;

  /// Gives the shards of these arrays addresses in host memory. For a save, it fills them.
  virtual void stage(const std::vector<int>& numbers, std::vector<LocalArray>& arrays) = 0;

  /// Frees that memory. For a load, it first copies it to the device. Not called after a failure.
  virtual void release(const std::vector<int>& numbers) = 0;
};

/// Cuts a list of arrays into waves that fit a memory budget, and stages each in its turn.
class Waves {
 public:
  /// Positions [begin, end) in the list.
  struct Wave {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::int64_t bytes = 0;
  };

  /// A wave is as large as `wave_bytes` allows, but has at least one array. There is always one
  /// wave, even for an empty list. `stager` may be null if all arrays lie in host memory.
  Waves(std::vector<LocalArray>& arrays, std::vector<int> numbers, Stager* stager,
        std::int64_t wave_bytes);

  [[nodiscard]] const std::vector<Wave>& all() const { return waves_; }
  void stage(const Wave& wave);
  void release(const Wave& wave);

  /// Runs the Workers that `start` returns for each wave. Meanwhile it stages the next wave, if
  /// both fit in twice `wave_bytes`.
  void run(const std::function<std::unique_ptr<Workers>(const Wave&)>& start, const Poll& poll);

 private:
  [[nodiscard]] std::vector<int> on_device(const Wave& wave) const;

  std::vector<LocalArray>* arrays_;
  std::vector<int> numbers_;
  Stager* stager_;
  std::int64_t wave_bytes_;
  std::vector<Wave> waves_;
  std::int64_t untrimmed_bytes_ = 0;
};

}  // namespace shardkeep
