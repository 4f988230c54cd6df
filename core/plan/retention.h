// Which steps of a run are kept.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace shardkeep {

/// A directory that is named for a step.
struct Step {
  /// Where hosts differ, the later in this list stands.
  enum class Kind : std::uint8_t {
    Unfinished,  // nothing was committed there
    Damaged,     // something was, but it cannot be loaded
    Foreign,     // a checkpoint that no manager wrote
    Managed,
    Linked,     // a link to a checkpoint elsewhere
    Misplaced,  // a copy of another step
  };

  std::int64_t number = 0;
  Kind kind = Kind::Unfinished;
  std::optional<double> metric = {};
  /// When it was saved, in a form that sorts.
  std::string time = {};

  [[nodiscard]] bool is_listed() const {
    return kind != Kind::Unfinished && kind != Kind::Misplaced;
  }
  static auto fields(auto& self) {
    return std::tie(self.number, self.kind, self.metric, self.time);
  }
};

struct Retention {
  /// Zero keeps all.
  std::int64_t last = 0;
  /// These keep further steps: the multiples of a number, and the best by their metric.
  std::int64_t every = 0;
  std::int64_t best = 0;
  bool is_higher_better = false;
  /// As torch_xla has it: the last ones are those saved last, and not the highest.
  bool by_time = false;
};

/// Those with a metric, the best first. Of equals, the later is the better.
std::vector<std::int64_t> rank_by_metric(std::vector<Step> steps, bool is_higher_better);

/// What to delete now that `committed` is whole: never that step, a higher one, or any that holds
/// a checkpoint which a manager did not write. By time, higher ones may go too.
std::vector<std::int64_t> choose_expired(const std::vector<Step>& steps, std::int64_t committed,
                                         const Retention& retention);

}  // namespace shardkeep
