// What only a run in torch_xla's style has: the marker file by which torch_xla's CheckpointManager
// knows a finished step. manager/step_style.h lists the other differences.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "store/store.h"

namespace shardkeep {

/// The marker's contents, which are stored as a pickle.
struct XlaMarker {
  static constexpr const char* kName = ".manager_metadata";

  std::int64_t step = 0;
  /// Local time, as Python pickles a datetime.
  std::string time;

  static XlaMarker at(std::int64_t step, std::chrono::microseconds unix_time);

  /// When the step was saved, by this machine's time zone. Local time repeats an hour when the
  /// clocks go back, so `time_of_id` is returned if the marker was written from that save's id.
  [[nodiscard]] std::chrono::microseconds unix_time(
      std::chrono::microseconds time_of_id = {}) const;

  /// Returns nothing if the bytes are no marker.
  static std::optional<XlaMarker> decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  /// The marker in a step's directory, if it has a sound one.
  static std::optional<XlaMarker> read(Store& directory);
  /// Marks `step`, whose save `id` has committed in `directory`, as finished.
  static void write(Store& directory, std::int64_t step, const std::string& id, Clock& clock);
};

}  // namespace shardkeep
