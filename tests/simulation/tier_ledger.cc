#include "tier_ledger.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardkeep::simulation {

void TierLedger::begin_job(int host_set) {
  if (std::exchange(host_set_, host_set) != host_set) note_local_damage();
}

void TierLedger::begin_save(int version, std::int64_t step, int parent, int hosts_with_each_file) {
  const Save save{.step = step, .parent = parent, .hosts_with_each_file = hosts_with_each_file};
  if (saves_.try_emplace(version, save).second) moves_.push_back({.version = version});
}

void TierLedger::begin_rollback(int job, int version) {
  if (std::ranges::count(moves_, job, &Move::job) == 0) moves_.push_back({version, job});
}

std::size_t TierLedger::position_of(const Move& move) const {
  const auto is_it = [&](const Move& other) {
    return other.job == move.job && (move.job || other.version == move.version);
  };
  return std::ranges::find_if(moves_, is_it) - moves_.begin();
}

void TierLedger::acknowledge_save(int version) {
  saves_.at(version).is_acknowledged = true;
  local_floor_ = std::max(local_floor_.value_or(0), position_of({.version = version}));
}

void TierLedger::acknowledge_rollback(int job) {
  local_floor_ = std::max(local_floor_.value_or(0), position_of({.job = job}));
}

void TierLedger::acknowledge_drain(int version) {
  root_floor_ = std::max(root_floor_.value_or(0), position_of({.version = version}));
}

void TierLedger::acknowledge_drained_rollback(int job) {
  root_floor_ = std::max(root_floor_.value_or(0), position_of({.job = job}));
}

void TierLedger::note_lost_host() {
  has_lost_anything_ = true;
  const bool is_at_save = local_floor_ && !moves_[*local_floor_].job;
  if (!is_at_save || --saves_.at(moves_[*local_floor_].version).hosts_with_each_file == 0) {
    local_floor_.reset();
  }
}

void TierLedger::note_local_damage() {
  has_lost_anything_ = true;
  local_floor_.reset();
}

bool TierLedger::has_rollbacks() const {
  return std::ranges::any_of(moves_, [](const Move& move) { return move.job.has_value(); });
}

bool TierLedger::has_latest_locally() const {
  return local_floor_ && *local_floor_ + 1 == moves_.size() && !moves_.back().job;
}

std::string TierLedger::judge_load(std::int64_t step, std::optional<int> version) const {
  if (!version || !saves_.contains(*version)) return "a load gave wrong or mixed data";
  if (saves_.at(*version).step == step) return "";
  return concat("step ", step, " holds the data of step ", saves_.at(*version).step);
}

std::string TierLedger::judge_restart(int version, bool has_local_tier) const {
  const std::optional<std::size_t> floor =
      has_local_tier ? std::max(root_floor_, local_floor_) : root_floor_;
  if (!floor) return "";
  for (std::size_t i = *floor; i < moves_.size(); ++i) {
    if (moves_[i].version == version) return "";
    // A rollback may be on record although its step is lost, or is yet to be drained.
    if (!moves_[i].job || (has_local_tier && !has_lost_anything_)) continue;
    for (int earlier = moves_[i].version; earlier != 0; earlier = saves_.at(earlier).parent) {
      if (earlier == version) return "";
    }
  }
  return concat(has_local_tier ? "a restart" : "a restart from the root", " resumed from version ",
                version, ", although the run was known to be at version ", moves_[*floor].version);
}

std::set<std::int64_t> TierLedger::steps_up_to(int version) const {
  std::set<std::int64_t> steps;
  for (; version != 0; version = saves_.at(version).parent) {
    if (saves_.at(version).is_acknowledged) steps.insert(saves_.at(version).step);
  }
  return steps;
}

}  // namespace shardkeep::simulation
