// Applies the rules, takes the signals, and leaves the rest to the agreement.
#include "manager/schedule.h"

#include <algorithm>
#include <utility>

#include "base/advice.h"

namespace shardkeep {
namespace {

bool is_multiple(std::int64_t step, std::int64_t every) { return every > 0 && step % every == 0; }

}  // namespace

Schedule::Schedule(Session& session, Group& group, std::string name, SessionOptions options,
                   Rules rules)
    : group_(&group),
      name_(std::move(name)),
      options_(std::move(options)),
      rules_(std::move(rules)),
      last_save_(options_.clock->now()),
      last_save_for_root_(last_save_) {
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
  const auto due = next_due();
  const bool has_interval = due || rules_.every_steps > 0 || rules_.local_every_steps > 0;
  const bool is_by_rule = !has_interval || is_multiple(step, rules_.every_steps) ||
                          is_multiple(step, rules_.local_every_steps);
  bool wants_stop = std::exchange(is_preempted_, false);
  if (const int number = watch_ ? watch_->take() : 0; number != 0) {
    signal_ = number;
    wants_stop = true;
  }

  Decision decision = is_by_rule ? Decision::Save : Decision::Skip;
  if (group_->size() > 1 && (due || !rules_.signals.empty() || rules_.expects_notice)) {
    if (!agreement_) {
      agreement_ = std::make_unique<TurnAgreement>(*group_, name_, options_, step);
      agreement_->note_save(due);
    }
    decision = std::max(decision, agreement_->take_turn(wants_stop, poll));
  } else if (wants_stop) {
    decision = Decision::SaveAndStop;
  } else if (due && options_.clock->now() >= *due) {
    decision = Decision::Save;
  }
  must_stop_ = decision == Decision::SaveAndStop;
  last_ = {step, must_stop_ ? Decision::Save : decision};
  return decision;
}

std::optional<Clock::Duration> Schedule::next_due() const {
  const auto [shorter, longer] =
      std::minmax(rules_.every_microseconds, rules_.local_every_microseconds);
  if (longer == 0) return std::nullopt;
  return last_save_ + Clock::Duration(shorter > 0 ? shorter : longer);
}

bool Schedule::take_turn_of_root(std::int64_t step, bool is_wanted) {
  const bool has_both_intervals =
      (rules_.every_steps > 0 || rules_.every_microseconds > 0) &&
      (rules_.local_every_steps > 0 || rules_.local_every_microseconds > 0);
  const bool is_time = rules_.every_microseconds > 0 &&
                       (last_save_ - last_save_for_root_).count() >= rules_.every_microseconds;
  if (!is_wanted && has_both_intervals && !is_time && !is_multiple(step, rules_.every_steps)) {
    return false;
  }
  last_save_for_root_ = last_save_;
  return true;
}

void Schedule::note_stop() {
  must_stop_ = false;
  if (watch_) SignalWatch::note_answer();
}

int Schedule::stop_watching() {
  agreement_.reset();
  if (const int number = watch_ ? watch_->take() : 0; number != 0) signal_ = number;
  const bool is_answered = watch_ && watch_->is_answered();
  watch_.reset();
  const int number = std::exchange(signal_, 0);
  return number != 0 && !is_answered && SignalWatch::is_fatal(number) ? number : 0;
}

void Schedule::note_save() {
  last_save_ = options_.clock->now();
  if (agreement_) agreement_->note_save(next_due());
}

void Schedule::watch() {
  if (!watch_ && !rules_.signals.empty()) watch_.emplace(rules_.signals);
}

}  // namespace shardkeep
