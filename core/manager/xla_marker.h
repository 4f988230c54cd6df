// The file by which torch_xla's CheckpointManager knows a finished step.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

struct XlaMarker {
  static constexpr const char* kName = ".manager_metadata";

  std::int64_t step = 0;
  /// Local time, as Python pickles a datetime.
  std::string time;

  static XlaMarker at(std::int64_t step, std::chrono::microseconds unix_time);

  /// By this machine's time zone. In the hour that repeats as the clocks go back, it may be either.
  [[nodiscard]] std::chrono::microseconds unix_time() const;

  /// Nothing if it is damaged.
  static std::optional<XlaMarker> decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;
};

}  // namespace shardkeep
