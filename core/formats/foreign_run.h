// The steps of a run that another stack wrote, such as Orbax's CheckpointManager or DeepSpeed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// Asks the table of formats for the steps in a root that has these names. It makes no request
/// unless some name suggests a step. Not collective.
ForeignRun find_foreign_run(Store& root, const std::vector<std::string>& names, StepSearch search);

// The rest is for the formats' own find_steps.

/// The number in a name such as global_step40 or iter_0000040.
std::optional<std::int64_t> number_between(std::string_view name, std::string_view prefix,
                                           std::string_view suffix = "");

/// The file in which Megatron and verl record the last step that they have finished saving.
inline constexpr const char* kTrackerName = "latest_checkpointed_iteration.txt";

/// The text of a small file that names the latest step, without spaces around it. "" if `names`
/// lacks the file, or if it is a directory.
std::string read_pointer(Store& root, const std::vector<std::string>& names,
                         const std::string& name);

/// The steps that are called `prefix` and a number. `latest` is the step that the file `pointer`
/// names, if there is one. A stack writes that file last, so higher steps are unfinished, or were
/// abandoned, and are left out.
ForeignRun numbered_steps(const std::vector<std::string>& names, std::string_view prefix,
                          std::optional<std::int64_t> latest, const std::string& pointer);

/// The names in a subdirectory, in ascending order. Empty if it is a file, or is not there.
std::vector<std::string> names_in(Store& store, const std::string& directory);

}  // namespace shardkeep
