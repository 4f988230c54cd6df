// What the callers of save were told, and so what a load owes them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "events.h"

namespace shardkeep::simulation {

/// Methods that judge return what is wrong, or "". Without a manager, every save is of step 0.
class Ledger {
 public:
  struct Save {
    int act = 0;
    int job = 0;
    std::int64_t step = 0;
    /// Empty until the call has returned on some rank.
    std::string id = {};

    [[nodiscard]] bool is_acknowledged() const { return !id.empty(); }
  };
  struct Loaded {
    std::int64_t step = 0;
    std::string id;
    /// Nothing if the elements are not those of one save.
    std::optional<int> version;
  };

  /// Every rank calls these. Versions rise with each save of a job.
  void begin(int version, const Save& save) { saves_.try_emplace(version, save); }
  /// Returns whether it is the first to.
  bool acknowledge(int version, const std::string& id);

  [[nodiscard]] bool owes_anything() const;

  /// A load must give a whole save, and none that precedes one which `earlier` has acknowledged.
  [[nodiscard]] std::string judge_load(const Loaded& loaded, const Ledger& earlier) const;
  /// An acknowledged step must be listed, until a later one is and `keep` later ones were begun.
  [[nodiscard]] std::string judge_steps(const std::vector<std::int64_t>& listed, int keep) const;

  /// Whether it was acknowledged, and no other save of its step was begun beside it or after.
  [[nodiscard]] bool is_last_word(int version) const;

  void count_load(int version, Counters& counters) const;
  void count_pruned(const std::vector<std::int64_t>& listed, Counters& counters) const;

 private:
  std::map<int, Save> saves_;
};

}  // namespace shardkeep::simulation
