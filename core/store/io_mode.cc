#include "store/io_mode.h"

#include <map>
#include <string>

#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

IoTrial& trial_of(std::uint64_t device, bool is_write) {
  static std::mutex mutex;
  // Never destroyed, as a background save may outlast main().
  static auto* const trials = new std::map<std::pair<std::uint64_t, bool>, IoTrial>;
  const std::scoped_lock lock(mutex);
  return (*trials)[{device, is_write}];
}

}  // namespace

IoMode io_mode_named(std::string_view name) {
  if (name.empty() || name == "auto") return IoMode::Auto;
  if (name == "direct") return IoMode::Direct;
  if (name == "buffered") return IoMode::Buffered;
  fail("SHARDKEEP_IO is ", in_quotes(std::string(name)),
       "; set it to auto, direct or buffered, or unset it");
}

IoTrial::Turn IoTrial::next(IoMode mode, std::int64_t bytes) {
  if (mode != IoMode::Auto) return {mode == IoMode::Direct, false};
  const std::scoped_lock lock(mutex_);
  if (moved_ >= limits::kBytesBetweenTrials) {
    moved_ = recorded_in_stage_ = 0;
    stage_ = 0;
    scores_ = {};
  }
  // All threads change over together, in an order that cancels a steady drift.
  constexpr std::array kIsDirect{true, false, false, true};
  moved_ += bytes;
  if (stage_ < kIsDirect.size()) return {kIsDirect.at(stage_), true, stage_};
  // Direct I/O leaves more of the processor and the cache to training, so it wins a near tie.
  constexpr double kClearLead = 1.15;
  const auto& [buffered, direct] = scores_;
  return {buffered.bytes * direct.seconds <= kClearLead * direct.bytes * buffered.seconds, false};
}

void IoTrial::record(Turn turn, std::int64_t bytes, std::chrono::duration<double> time) {
  if (!turn.is_timed) return;
  const std::scoped_lock lock(mutex_);
  Score& score = turn.is_direct ? scores_.back() : scores_.front();
  score.bytes += static_cast<double>(bytes);
  score.seconds += time.count();
  if (turn.stage != stage_) return;
  recorded_in_stage_ += bytes;
  if (recorded_in_stage_ < limits::kTrialStageBytes) return;
  recorded_in_stage_ = 0;
  ++stage_;
}

IoTrial& IoTrial::of_reads(std::uint64_t device) { return trial_of(device, false); }

IoTrial& IoTrial::of_writes(std::uint64_t device) { return trial_of(device, true); }

}  // namespace shardkeep
