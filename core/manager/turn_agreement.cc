// The training thread's turns, and the thread that agrees on one of them with the other ranks.
#include "manager/turn_agreement.h"

#include <unistd.h>

#include <algorithm>

namespace shardkeep {
namespace {

/// The number of the agreement that some rank is waiting for, counted from 1.
constexpr const char* kAlarmKey = "alarm";
/// Set by a rank that has ended its loop.
constexpr const char* kLeftKey = "left";
constexpr const char* kFirstStepKey = "first-step";

/// Numbers are stored with a word before them, as a Group takes no value of a single character.
using TaggedNumber = std::pair<std::string, std::int64_t>;
std::string tagged(std::int64_t number) { return wire::encode(TaggedNumber("number", number)); }
std::int64_t untagged(const std::string& value) { return wire::decode<TaggedNumber>(value).second; }

}  // namespace

TurnAgreement::TurnAgreement(Group& group, const std::string& name, SessionOptions options,
                             std::int64_t first_step)
    : channel_(group, name),
      options_(std::move(options)),
      process_(::getpid()),
      request_poll_([this] {
        if (is_closing_) fail(ErrorCode::Usage, "the manager is closed");
      }),
      changed_(Threads::current().make_condition()),
      thread_(Threads::current().make_thread_set()) {
  thread_->start([this, first_step] {
    try {
      run(first_step);
    } catch (...) {  // NOLINT(bugprone-empty-catch): only as the process ends
    }
  });
}

TurnAgreement::~TurnAgreement() {
  if (::getpid() != process_) {            // a forked child has a copy of the object, and no thread
    static_cast<void>(thread_.release());  // NOLINT(bugprone-unused-return-value)
    static_cast<void>(changed_.release());  // NOLINT(bugprone-unused-return-value)
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
    changed_->notify_all();
  }
  thread_.reset();
  channel_.history().note_stale({kAlarmKey, kLeftKey, kFirstStepKey});
}

StepDecision TurnAgreement::wish() const {
  if (is_over_) return StepDecision::Skip;
  if (wants_stop_) return StepDecision::SaveAndStop;
  return due_ && options_.clock->now() >= *due_ ? StepDecision::Save : StepDecision::Skip;
}

StepDecision TurnAgreement::take_turn(bool wants_stop, const Poll& poll) {
  std::unique_lock lock(mutex_);
  wants_stop_ |= wants_stop && turns_to_stop_.empty();
  while (!failure_ && (is_held_ || wish() != StepDecision::Skip)) {
    if (!is_held_) changed_->notify_all();
    changed_->wait(lock, limits::kPollInterval);
    lock.unlock();
    poll();
    lock.lock();
  }
  if (const std::optional<Error> failure = std::exchange(failure_, std::nullopt)) {
    changed_->notify_all();
    throw Error(*failure);
  }
  const std::int64_t turn = next_turn_++;
  if (turns_to_stop_.erase(turn) > 0) return StepDecision::SaveAndStop;
  const bool is_due = !turns_to_save_.empty() && *turns_to_save_.begin() <= turn;
  return is_due ? StepDecision::Save : StepDecision::Skip;
}

void TurnAgreement::note_save(std::optional<Clock::Duration> next_due) {
  const std::scoped_lock lock(mutex_);
  // A later turn stays, as another rank may not have heard of it yet.
  turns_to_save_.erase(turns_to_save_.begin(), turns_to_save_.lower_bound(next_turn_));
  due_ = next_due;
  changed_->notify_all();
}

/// The more ranks there are, the less often each may ask the one store.
Clock::Duration TurnAgreement::look_interval() const {
  return std::max<Clock::Duration>(limits::kAlarmInterval,
                                   10 * limits::kStoreTimePerLook * channel_.size());
}

void TurnAgreement::run(std::int64_t first_step) {
  compare_first_step(first_step);
  while (await_cause()) agree();
  leave();
}

void TurnAgreement::compare_first_step(std::int64_t step) {
  std::int64_t first = step;
  succeeds([&] { first = untagged(channel_.claim(kFirstStepKey, tagged(step), request_poll_)); });
  if (first == step) return;
  const std::scoped_lock lock(mutex_);
  failure_.emplace(concat("this rank began at step ", step, " and another at step ", first,
                          "; every rank must call save and should_save with the same steps"),
                   ErrorCode::Mismatch);
}

bool TurnAgreement::await_cause() {
  Clock& clock = *options_.clock;
  Clock::Duration next_look = clock.now() + look_interval();
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    if (is_over_ || failure_) {
      changed_->wait(lock, std::nullopt);
      continue;
    }
    if (wish() != StepDecision::Skip) return true;
    if (clock.now() < next_look) {
      const Clock::Duration until = std::min(next_look, due_.value_or(next_look));
      changed_->wait(lock, std::max(until - clock.now(), limits::kShortestSleep));
      continue;
    }
    lock.unlock();
    std::int64_t alarm = 0;
    const bool has_answer = succeeds([&] {
      if (const auto value = channel_.get({kAlarmKey}, request_poll_).front()) {
        alarm = untagged(*value);
      }
    });
    if (alarm > agreements_) return true;
    // Rank 0 may have ended its loop and taken the store along, which is no failure.
    next_look = clock.now() + (look_interval() * (has_answer ? 1 : limits::kSilentLooks));
    lock.lock();
  }
  return false;
}

void TurnAgreement::agree() {
  std::unique_lock lock(mutex_);
  is_held_ = true;
  const Proposal own(next_turn_, wish());
  lock.unlock();
  std::optional<Proposal> agreed;
  std::optional<Error> failure;
  try {
    agreed = exchange(own);
  } catch (const Error& error) {
    failure = error;
  }
  ++agreements_;

  lock.lock();
  is_held_ = false;
  changed_->notify_all();
  failure_ = failure;
  is_over_ = !agreed && !failure;
  if (!agreed || agreed->second == StepDecision::Skip) return;
  const bool stops = agreed->second == StepDecision::SaveAndStop;
  (stops ? turns_to_stop_ : turns_to_save_).insert(agreed->first);
  wants_stop_ &= !stops;
  due_.reset();
}

std::optional<TurnAgreement::Proposal> TurnAgreement::exchange(const Proposal& own) {
  Clock& clock = *options_.clock;
  const auto sound_alarm = [&] {
    channel_.set({{kAlarmKey, tagged(agreements_ + 1)}}, request_poll_);
  };
  // The time is up on all ranks at about once, and so needs an alarm only if some do not come.
  bool owes_alarm = own.second == StepDecision::Save;
  if (own.second == StepDecision::SaveAndStop) sound_alarm();

  bool has_rank_left = false;
  SessionOptions options = options_;
  options.interrupt = [&, next_look = clock.now() + look_interval()]() mutable {
    if (is_closing_) leave();
    if (!is_closing_ && clock.now() >= next_look) {
      next_look = clock.now() + look_interval();
      if (std::exchange(owes_alarm, false)) sound_alarm();
      has_rank_left = has_a_rank_left();
    }
    if (is_closing_ || has_rank_left) fail(ErrorCode::Usage, "a rank has closed its manager");
  };
  Session session(channel_, {.verb = "agree on", .typed_path = "a step", .resolved_path = "a step"},
                  options);
  std::optional<Proposal> agreed;
  try {
    session.run([&] {
      agreed = session.reduce(own, [](const Proposal& one, const Proposal& other) {
        return Proposal(std::max(one.first, other.first), std::max(one.second, other.second));
      });
    });
  } catch (const Error&) {
    // Once this rank has the result, others may have it too, and be on their way to that turn.
    if (!agreed && !has_rank_left && !is_closing_ && !has_a_rank_left()) throw;
  }
  return agreed;
}

bool TurnAgreement::has_a_rank_left() {
  bool has_left = false;
  succeeds([&] { has_left = channel_.get({kLeftKey}, request_poll_).front().has_value(); });
  return has_left;
}

void TurnAgreement::leave() {
  if (std::exchange(has_left_, true)) return;
  const Clock::Duration end = options_.clock->now() + limits::kGrace;
  succeeds([&] {
    channel_.set({{kLeftKey, "left"}}, [&] {
      if (options_.clock->now() >= end) fail(ErrorCode::TimedOut, "the store is silent");
    });
  });
}

}  // namespace shardkeep
