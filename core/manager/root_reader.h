// One host's view of a run's root, kept up to date with few requests.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "manager/retention.h"

namespace shardkeep {

/// The names in a root by their meaning, each list in ascending order.
struct RootListing {
  std::vector<std::int64_t> steps;
  std::vector<std::string> notes;
  std::vector<std::string> index_ids;
  /// All else, which may be another stack's steps. Two listings are equal whatever these are.
  std::vector<std::string> others;

  static RootListing of(Store& root, StepStyle style);
  bool operator==(const RootListing& other) const {
    return steps == other.steps && notes == other.notes && index_ids == other.index_ids;
  }
  static auto fields(auto& self) { return std::tie(self.steps, self.notes, self.index_ids); }
};

/// What one host sees in a root.
struct RootView {
  /// The steps as their directories show them, in ascending order.
  std::vector<Step> steps;
  std::vector<std::string> notes;

  static auto fields(auto& self) { return std::tie(self.steps, self.notes); }
};

std::vector<Note> parse_notes(const std::vector<std::string>& names);

/// Reads the steps of one root, and remembers them. In a short run it checks them all at each look.
/// In a long one it takes them from the index, and checks only those that decisions rest on.
class RootReader {
 public:
  RootReader(StepStyle style, const Retention& retention) : style_(style), retention_(retention) {}

  /// Brings the view up to date. `listing` is a fresh one. The step `focus` is checked in any case.
  RootView look(Store& root, RootListing listing, std::optional<std::int64_t> focus);

  /// The step's directory is about to change, or has. Returns what the last look took it for.
  Step::Kind forget(std::int64_t step) {
    const auto known = known_.extract(step);
    return known ? known.mapped().step.kind : Step::Kind::Unfinished;
  }
  /// Makes the root's index say what the last look saw, but for the steps forgotten since.
  void write_index(Store& root, Clock& clock);
  /// Whether a crash while `step` is saved again would leave readers with a wrong or no index.
  [[nodiscard]] bool needs_index_before_saving(std::int64_t step) const;

 private:
  struct Known {
    Step step;
    /// Whether this process has read the directory, and not just the index.
    bool is_first_hand = false;
  };

  [[nodiscard]] bool is_long() const;
  [[nodiscard]] bool has_current_index() const;
  bool read_index(Store& root);
  bool inspect(Store& root, const std::vector<std::int64_t>& numbers);
  bool update(Store& root, std::optional<std::int64_t> focus);
  [[nodiscard]] std::vector<Step> steps() const;
  [[nodiscard]] std::vector<std::int64_t> decisive_steps() const;

  StepStyle style_;
  Retention retention_;
  RootListing listing_;
  std::map<std::int64_t, Known> known_;
  /// The index that `known_` agrees with.
  std::string index_id_;
  /// The text of that index, which tells what steps it lists.
  std::string index_text_;
};

}  // namespace shardkeep
