#include "ledger.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"

namespace shardkeep::simulation {

void Ledger::begin(int version, const Save& save) {
  if (saves_.try_emplace(version, save).second) moves_.push_back({version});
}

bool Ledger::acknowledge(int version, const std::string& id) {
  for (Move& move : moves_) move.is_acknowledged |= !move.job && move.version == version;
  return std::exchange(saves_.at(version).id, id).empty();
}

void Ledger::begin_rollback(int job, int version) {
  if (std::ranges::count(moves_, job, &Move::job) == 0) moves_.push_back({version, job});
}

bool Ledger::acknowledge_rollback(int job) {
  return !std::exchange(std::ranges::find(moves_, job, &Move::job)->is_acknowledged, true);
}

std::optional<std::int64_t> Ledger::damaged_step() const {
  return damaged_ == 0 ? std::nullopt : std::optional(saves_.at(damaged_).step);
}

bool Ledger::has_rollbacks() const {
  return std::ranges::any_of(moves_, [](const Move& move) { return move.job.has_value(); });
}

std::set<int> Ledger::resumable() const {
  std::set<int> versions{0};
  for (const Move& move : moves_) {
    if (move.is_acknowledged) versions.clear();
    versions.insert(move.version);
  }
  return versions;
}

std::optional<std::set<std::int64_t>> Ledger::steps_between(int ancestor, int descendant) const {
  std::set<std::int64_t> steps;
  int version = descendant;
  for (; version > ancestor; version = saves_.at(version).parent)
    steps.insert(saves_.at(version).step);
  steps.erase(saves_.at(ancestor).step);
  return version == ancestor ? std::optional(steps) : std::nullopt;
}

std::string Ledger::judge_retention(const History& history, int keep) const {
  for (const auto& [version, save] : saves_) {
    const bool is_owed = save.is_acknowledged() || save.is_pinned;
    if (!is_owed || history.find(save.step) != nullptr) continue;
    bool may_be_pruned = false;
    bool is_replaced = false;
    for (const auto& [later, other] : saves_) {
      const auto between = steps_between(version, later);
      may_be_pruned |= between && std::ssize(*between) >= keep;
      is_replaced |= later > version && other.step == save.step;
    }
    const bool stays = save.is_pinned || (version == damaged_ && is_damage_found_);
    if (is_replaced || (may_be_pruned && !stays)) continue;
    return concat("step ", save.step, save.is_pinned ? " was pinned" : " should be kept",
                  ", but is not listed");
  }
  return "";
}

std::string Ledger::judge_place(const Step& step, int version, int latest) const {
  const Save& save = saves_.at(version);
  if (step.is_abandoned == steps_between(version, latest).has_value()) {
    return concat("step ", step.number,
                  step.is_abandoned ? " is on the live line, but is called abandoned"
                                    : " was abandoned, but counts as live");
  }
  if (save.is_pinned && !step.is_pinned) return concat("step ", step.number, " has lost its pin");
  if (save.metric && step.metric != save.metric)
    return concat("step ", step.number, " has lost its metric");
  return "";
}

bool Ledger::owes_anything() const {
  return std::ranges::any_of(saves_, [](const auto& one) { return one.second.is_acknowledged(); });
}

std::string Ledger::judge_load(const Loaded& loaded, const Ledger& earlier) const {
  if (!loaded.version || !saves_.contains(*loaded.version))
    return "a load gave wrong or mixed data";
  const int version = *loaded.version;
  const Save& found = saves_.at(version);
  if (found.step != loaded.step || (found.is_acknowledged() && found.id != loaded.id)) {
    return concat("a load gave the data of version ", version, " under another save's name");
  }
  for (const auto& [other, save] : earlier.saves_) {
    if (!save.is_acknowledged() || save.step != loaded.step) continue;
    // Of two jobs that ran side by side, only the ids tell which was the later.
    const bool are_concurrent = save.act == found.act && save.job != found.job;
    if (loaded.id < save.id || (!are_concurrent && version < other)) {
      return concat("a load gave version ", version, " after version ", other, " was acknowledged");
    }
  }
  return "";
}

std::string Ledger::judge_steps(const std::vector<std::int64_t>& listed, int keep) const {
  std::set<std::int64_t> begun;
  for (const auto& [version, save] : saves_) begun.insert(save.step);
  for (const auto& [version, save] : saves_) {
    if (!save.is_acknowledged() || std::ranges::count(listed, save.step) > 0) continue;
    if (listed.empty() || listed.back() < save.step ||
        std::distance(begun.upper_bound(save.step), begun.end()) < keep) {
      return concat("step ", save.step, " was acknowledged and should be kept, but is not listed");
    }
  }
  return "";
}

bool Ledger::is_last_word(int version) const {
  const Save& own = saves_.at(version);
  return own.is_acknowledged() && std::ranges::none_of(saves_, [&](const auto& one) {
           const Save& other = one.second;
           const bool is_beside = other.act == own.act && other.job != own.job;
           return other.step == own.step && (one.first > version || is_beside);
         });
}

void Ledger::count_load(int version, Counters& counters) const {
  counters.count(saves_.at(version).is_acknowledged() ? Event::LoadedAcknowledged
                                                      : Event::LoadedLater);
  const auto& [last, save] = *saves_.rbegin();
  if (version < last && !save.is_acknowledged()) counters.count(Event::LoadedAfterFailure);
}

void Ledger::count_pruned(const std::vector<std::int64_t>& listed, Counters& counters) const {
  for (const auto& [version, save] : saves_) {
    if (save.is_acknowledged() && std::ranges::count(listed, save.step) == 0) {
      counters.count(Event::PrunedStep);
    }
  }
}

}  // namespace shardkeep::simulation
