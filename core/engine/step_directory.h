// One step's directory under a manager's root: its name, what it holds, and deleting that.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plan/retention.h"
#include "store/store.h"

namespace shardkeep {

/// Ours is root/step-7. torch_xla's is root/7, with a marker file.
enum class StepStyle : std::uint8_t { Own, Xla };

std::string step_name(StepStyle style, std::int64_t number);
std::optional<std::int64_t> step_number(StepStyle style, const std::string& name);

/// Nothing if the directory is none of a manager's business.
std::optional<Step> inspect_step(Store& directory, StepStyle style, std::int64_t number);

// Deleting takes two stages, so that no manifest outlives its data on any host.
void retract_step(Store& directory, StepStyle style);
void remove_step_data(Store& directory, StepStyle style);

}  // namespace shardkeep
