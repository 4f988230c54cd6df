// Times the phases, and calls the observer now and then.
#include "communication/call_progress.h"

#include <algorithm>

#include "base/limits.h"

namespace shardkeep {
namespace {

double in_seconds(Clock::Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

void CallProgress::enter(std::string phase) {
  earlier_phases_ = phases();
  entered_ = clock_->now();
  phase_ = std::move(phase);
}

CallProgress::Phases CallProgress::phases() const {
  Phases all = earlier_phases_;
  auto current = std::ranges::find(all, phase_, &Phases::value_type::first);
  if (current == all.end()) current = all.emplace(all.end(), phase_, 0);
  current->second += in_seconds(clock_->now() - entered_);
  return all;
}

void CallProgress::complete() {
  done_ = total_;
  if (total_ > 0) report();
}

void CallProgress::report_if_due() {
  if (observer_ && clock_->now() - last_report_ >= limits::kProgressInterval) report();
}

void CallProgress::report() {
  if (!observer_) return;
  observer_({.phase = phase_,
             .done_bytes = std::min(done_.load(), total_),
             .total_bytes = total_,
             .seconds = in_seconds(clock_->now() - start_)});
  last_report_ = clock_->now();
}

}  // namespace shardkeep
