// How a run lays out its steps: in shardkeep's way, or as torch_xla's CheckpointManager does.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

enum class StepStyle : std::uint8_t { Native, Xla };

/// All that depends on a run's style. A run in torch_xla's style must stay usable by torch_xla's
/// own manager, which is where each difference comes from.
struct StyleTraits {
  /// What stands before the number in the name of a step's directory.
  std::string_view prefix;
  /// Whether steps are saved in ascending order, so that going back to a lower one is a rollback.
  /// If not, they may come in any order, and the newest is the one that was saved last.
  bool steps_ascend = false;
  /// Whether a long run has an index. torch_xla's manager would not keep one true.
  bool may_have_index = false;
  /// Whether a finished step has an XlaMarker. Stock DCP's files in such a run are then torch_xla's
  /// steps, which that manager may save again under the same file names.
  bool has_xla_marker = false;
  /// Whether the steps that Orbax, DeepSpeed or another stack has left in the root count as the
  /// run's own first steps.
  bool may_follow_other_stacks = false;
};

constexpr StyleTraits traits_of(StepStyle style) {
  if (style == StepStyle::Xla) return {.prefix = "", .has_xla_marker = true};
  return {.prefix = "step-",
          .steps_ascend = true,
          .may_have_index = true,
          .may_follow_other_stacks = true};
}

}  // namespace shardkeep
