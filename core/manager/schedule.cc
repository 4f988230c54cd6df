#include "manager/schedule.h"

#include <algorithm>
#include <utility>

#include "base/advice.h"

namespace shardkeep {

Schedule::Schedule(Session& session, Group& group, Rules rules)
    : group_(&group),
      clock_(&session.clock()),
      rules_(std::move(rules)),
      last_save_(clock_->now()) {
  session.gather(wire::encode(rules_), [&](const auto& all) {
    const auto other = std::ranges::find_if(all, [&](const auto& one) { return one != all[0]; });
    if (other != all.end()) {
      fail(ErrorCode::Mismatch, "rank 0 and rank ", other - all.begin(),
           " differ in when they save", advice(Advice::SameSchedule));
    }
    return true;
  });
}

Schedule::Decision Schedule::decide(std::int64_t step, const Poll& poll) {
  if (must_stop_) return Decision::SaveAndStop;
  if (last_ && last_->first == step) return last_->second;
  watch();
  const bool is_timed = rules_.every_microseconds > 0;
  Decision decision = Decision::Skip;
  if ((rules_.every_steps > 0 ? step % rules_.every_steps == 0 : !is_timed) ||
      (is_timed && (clock_->now() - last_save_).count() >= rules_.every_microseconds)) {
    decision = Decision::Save;
  }
  if (const int number = watch_ ? watch_->take() : 0; number != 0) {
    signal_ = number;
    decision = Decision::SaveAndStop;
  }
  if (std::exchange(is_preempted_, false)) decision = Decision::SaveAndStop;
  if (group_->size() > 1 && (is_timed || !rules_.signals.empty() || rules_.expects_notice)) {
    decision = agree(step, decision, poll);
  }
  must_stop_ = decision == Decision::SaveAndStop;
  last_ = {step, must_stop_ ? Decision::Save : decision};
  return decision;
}

/// The first rank to reach a step decides it for all. If this rank wants to stop and the step is
/// decided already, it claims the next one that no rank has reached.
Schedule::Decision Schedule::agree(std::int64_t step, Decision wish, const Poll& poll) {
  const Decision decision = claim(turn_++, step, wish, poll);
  for (std::int64_t turn = turn_; wish == Decision::SaveAndStop && decision != wish; ++turn) {
    if (claim(turn, std::nullopt, wish, poll) == wish) break;
  }
  Group::Keys spent;  // a few at a time, so that no step is held up
  while (group_->rank() == 0 && erased_ < passed_by_all_ && spent.size() < 2) {
    spent.push_back(key(erased_++));
  }
  if (!spent.empty()) group_->erase(spent, poll);
  return decision;
}

/// Proposes `wish` for the `turn`-th step of this manager, and returns the proposal that came
/// first.
Schedule::Decision Schedule::claim(std::int64_t turn, std::optional<std::int64_t> step,
                                   Decision wish, const Poll& poll) {
  auto claimed = std::pair(step, wish);
  std::string stored;
  try {
    stored = group_->claim(key(turn), wire::encode(claimed), poll);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::TimedOut) throw;
    return wish;  // rank 0 may have ended its loop and taken the store along. A save would tell.
  }
  claimed = wire::decode<decltype(claimed)>(stored);
  if (step && claimed.first && claimed.first != step) {
    fail(ErrorCode::Mismatch, "another rank is at step ", *claimed.first,
         " in its place; every rank must call save and should_save with the same steps");
  }
  return claimed.second;
}

void Schedule::note_stop() {
  must_stop_ = false;
  if (watch_) SignalWatch::note_answer();
}

int Schedule::stop_watching() {
  if (const int number = watch_ ? watch_->take() : 0; number != 0) signal_ = number;
  const bool is_answered = watch_ && watch_->is_answered();
  watch_.reset();
  const int number = std::exchange(signal_, 0);
  return number != 0 && !is_answered && SignalWatch::is_fatal(number) ? number : 0;
}

void Schedule::note_save() {
  last_save_ = clock_->now();
  passed_by_all_ = turn_;
}

void Schedule::watch() {
  if (!watch_ && !rules_.signals.empty()) watch_.emplace(rules_.signals);
}

}  // namespace shardkeep
