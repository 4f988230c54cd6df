// How far one rank has come in a call, and where its time went.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"

namespace shardkeep {

/// The phases of a call, and a count of the tensors' bytes that this rank has moved. Any thread may
/// call advance(). The other methods are for the session's own thread.
class CallProgress {
 public:
  struct Status {
    std::string phase;
    std::int64_t done_bytes = 0;
    /// Zero until the call knows what this rank is to move.
    std::int64_t total_bytes = 0;
    double seconds = 0;
  };
  /// A function that is told the status from time to time. If it throws, the call fails.
  using Observer = std::function<void(const Status&)>;
  /// Each phase with its seconds, in the order of first entry.
  using Phases = std::vector<std::pair<std::string, double>>;

  explicit CallProgress(Clock& clock)
      : clock_(&clock), start_(clock.now()), entered_(start_), last_report_(start_) {}

  void observe(Observer observer) { observer_ = std::move(observer); }

  [[nodiscard]] const std::string& phase() const { return phase_; }
  void enter(std::string phase);
  /// The time in each phase so far, the current one included.
  [[nodiscard]] Phases phases() const;

  /// Adds to the bytes that are to be moved.
  void expect(std::int64_t bytes) { total_ += bytes; }
  void advance(std::int64_t bytes) { done_.fetch_add(bytes, std::memory_order_relaxed); }
  /// Notes and reports that all expected bytes have been moved. The steps may have been estimates.
  void complete();

  /// Tells the observer, if it has not been told for limits::kProgressInterval.
  void report_if_due();

 private:
  void report();

  Clock* clock_;
  Clock::Duration start_;
  Clock::Duration entered_;
  Clock::Duration last_report_;
  std::string phase_ = "starting";
  Phases earlier_phases_;
  std::int64_t total_ = 0;
  std::atomic<std::int64_t> done_ = 0;
  Observer observer_;
};

}  // namespace shardkeep
