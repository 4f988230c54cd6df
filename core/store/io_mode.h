// Whether bulk data goes through the page cache or past it.
//
// Neither wins everywhere: O_DIRECT is three times as fast on one disk, and half as fast on the
// next. So the first transfers to a device take turns and are timed. They move real data.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string_view>

namespace shardkeep {

enum class IoMode : std::uint8_t {
  Auto,
  Direct,
  Buffered,  // and what it has brought into the cache is dropped again
  Plain,     // for memory, and for mounts that know best
};

/// From the value of SHARDKEEP_IO.
IoMode io_mode_named(std::string_view name);

/// The evidence for reads, or for writes, on one device. Any thread may call it.
class IoTrial {
 public:
  struct Turn {
    bool is_direct = false;
    /// If so, its time up to the device is to be recorded.
    bool is_timed = false;
    std::size_t stage = 0;
  };

  /// How to move the next `bytes`.
  Turn next(IoMode mode, std::int64_t bytes);
  void record(Turn turn, std::int64_t bytes, std::chrono::duration<double> time);

  /// They last as long as the process.
  static IoTrial& of_reads(std::uint64_t device);
  static IoTrial& of_writes(std::uint64_t device);

 private:
  struct Score {
    double bytes = 0;
    double seconds = 0;
  };

  std::mutex mutex_;
  std::int64_t moved_ = 0;
  std::size_t stage_ = 0;
  std::int64_t recorded_in_stage_ = 0;
  std::array<Score, 2> scores_;  // buffered, and direct
};

}  // namespace shardkeep
