// One step's directory under a manager's root: its name, what it holds, and deleting that.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "manager/step.h"
#include "store/store.h"

namespace shardkeep {

std::string step_name(StepStyle style, std::int64_t number);
/// The name of a step's directory, whoever saved it.
inline std::string directory_of(StepStyle style, const Step& step) {
  return step.foreign_directory.empty() ? step_name(style, step.number) : step.foreign_directory;
}
std::optional<std::int64_t> step_number(StepStyle style, std::string_view name);

/// Finds out what a step's directory holds. Returns nothing if that is none of a manager's
/// business. If the directory still has just the files of `earlier`, which this process has read
/// itself, the manifest is not read again.
std::optional<Step> inspect_step(Store& directory, StepStyle style, std::int64_t number,
                                 const Step* earlier = nullptr);

// Deleting takes two stages, so that no manifest outlives its data on any host. Both leave alone
// what was saved after `step` was inspected, and all files that are no part of a checkpoint.

/// Makes the step unfinished for good. Throws if the directory has come to hold something else.
/// `seen_here` is what this host saw of it, where `step` is what all hosts saw together.
void retract_step(Store& directory, StepStyle style, const Step& step, Step::Kind seen_here);
/// Deletes the data of a step that has been retracted on every host, and then its directory.
void remove_step_data(Store& directory, StepStyle style, const Step& step);

}  // namespace shardkeep
