#include "group/schedule.h"

#include <algorithm>
#include <utility>

namespace shardkeep {

Schedule::Schedule(Session& session, Group& group, Rules rules)
    : group_(&group),
      clock_(&session.clock()),
      rules_(std::move(rules)),
      last_save_(clock_->now()) {
  name_ = session.exchange(wire::encode(rules_), [&](const auto& all) {
    const auto other = std::ranges::find_if(all, [&](const auto& one) { return one != all[0]; });
    if (other != all.end()) {
      fail("rank 0 and rank ", other - all.begin(), " differ in every=, every_seconds= or ",
           "signals=; pass the same on all");
    }
    return "schedule/" + to_hex(clock_->random(), 16);
  });
}

Schedule::Decision Schedule::decide(std::int64_t step, const Poll& poll) {
  if (last_ && last_->first == step) return last_->second;
  watch();
  const bool is_timed = rules_.every_microseconds > 0;
  Decision decision = Decision::Skip;
  if ((rules_.every_steps > 0 ? step % rules_.every_steps == 0 : !is_timed) ||
      (is_timed && (clock_->now() - last_save_).count() >= rules_.every_microseconds)) {
    decision = Decision::Save;
  }
  const bool is_signalled = watch_ && watch_->take();
  if (is_signalled) decision = Decision::SaveAndStop;

  if (group_->size() > 1 && (is_timed || !rules_.signals.empty())) {
    decision = claim(turn_, decision, poll);
    for (std::int64_t turn = turn_ + 1; is_signalled && decision != Decision::SaveAndStop; ++turn) {
      if (claim(turn, Decision::SaveAndStop, poll) == Decision::SaveAndStop) break;
    }
    ++turn_;
    Group::Keys spent;  // a few at a time, so that no step is held up
    while (group_->rank() == 0 && erased_ < passed_by_all_ && spent.size() < 2) {
      spent.push_back(key(erased_++));
    }
    if (!spent.empty()) group_->erase(spent, poll);
  }
  last_ = {step, decision};
  return decision;
}

Schedule::Decision Schedule::claim(std::int64_t turn, Decision wish, const Poll& poll) {
  return wire::decode<Decision>(group_->claim(key(turn), wire::encode(wish), poll));
}

void Schedule::note_save() {
  last_save_ = clock_->now();
  passed_by_all_ = turn_;
}

void Schedule::watch() {
  if (!watch_ && !rules_.signals.empty()) watch_.emplace(rules_.signals);
}

}  // namespace shardkeep
