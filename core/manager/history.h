// A run's one history: which steps lie on the live line, and which is the latest and the best.
//
// When a run goes back to an earlier step and trains on from there, the steps that it leaves behind
// are abandoned. The others are the live line. Nothing here touches storage.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manager/note.h"
#include "manager/step.h"

namespace shardkeep {

/// A run's steps, with what follows from their order and from the run's notes.
struct History {
  /// In ascending order, with the notes applied to them.
  std::vector<Step> steps;
  /// The last choice that a step or a note records.
  Ranking ranking = Ranking::Default;

  /// `steps` are as their directories show them, in ascending order.
  static History of(StepStyle style, std::vector<Step> steps, std::vector<Note> notes);

  /// The step with this number. Null if there is no such step, or it is not listed.
  [[nodiscard]] const Step* find(std::int64_t number) const;
  /// The numbers of the steps that can be asked for, in ascending order.
  [[nodiscard]] std::vector<std::int64_t> listed() const;
  /// The steps of the live line, from its end backwards. Damaged ones are among them.
  [[nodiscard]] std::vector<std::int64_t> newest_first() const;
  /// The last step of the live line that is not known to be damaged.
  [[nodiscard]] std::optional<std::int64_t> latest() const;
  /// The latest() among the steps that the root has, and not just a local tier.
  [[nodiscard]] std::optional<std::int64_t> latest_in_root() const;
  /// The sound steps of the live line that have a metric. Of equals, the later is the better.
  [[nodiscard]] std::vector<std::int64_t> best_first() const;

  /// The rollbacks that only these steps bear witness to, as notes. Once those are written, the
  /// steps can be deleted and no abandoned one comes back.
  [[nodiscard]] std::vector<Note> rollbacks_known_only_from(
      const std::vector<std::int64_t>& numbers, const std::vector<Note>& notes) const;

  static auto fields(auto& self) { return std::tie(self.steps, self.ranking); }
};

}  // namespace shardkeep
