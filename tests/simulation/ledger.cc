#include "ledger.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"

namespace shardkeep::simulation {

bool Ledger::acknowledge(int version, const std::string& id) {
  return std::exchange(saves_.at(version).id, id).empty();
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
    const bool are_rivals = save.act == found.act && save.job != found.job;
    if (loaded.id < save.id || (!are_rivals && version < other)) {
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
