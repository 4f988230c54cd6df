// Which step of a run to load.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "manager/history.h"
#include "store/store.h"

namespace shardkeep {

/// The step that a caller asks for.
struct StepChoice {
  enum class Kind : std::uint8_t {
    Unstated,  // the latest, if the path is a run's root at all
    Latest,
    Best,
    Numbered,
  };

  Kind kind = Kind::Unstated;
  std::int64_t number = 0;

  [[nodiscard]] std::optional<std::int64_t> focus() const {
    return kind == Kind::Numbered ? std::optional(number) : std::nullopt;
  }
};

/// The chosen step, and then those to fall back to. Empty only if the run has no step at all and no
/// number is asked for; any other lack is thrown. `root` is for messages.
std::vector<std::int64_t> candidate_steps(const History& history, const StepChoice& choice,
                                          const std::string& root);

/// The style of the steps in a root that has these names, if there are any. Another stack's steps
/// are read in the native style.
std::optional<StepStyle> step_style_in(Store& root, const std::vector<std::string>& names);

/// Collective. The name of the chosen step's directory in `root`.
std::string find_step_directory(Session& session, Store& root, const StepChoice& choice);

}  // namespace shardkeep
