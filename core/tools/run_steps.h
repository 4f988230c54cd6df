// The command's work on a Manager's run: listing, choosing, pinning and deleting its steps.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manager/step_choice.h"
#include "tools/context.h"

namespace shardkeep {

struct RunListing {
  struct Entry {
    Step step;
    std::string directory;
    /// Of its data files, if shardkeep saved it.
    std::int64_t bytes = 0;
  };
  /// In ascending order. None if the path is no run's root.
  std::vector<Entry> entries;
  std::optional<std::int64_t> latest;
  std::optional<std::int64_t> best;
};

RunListing list_run(const ToolContext& context, Store& root);

/// The name of the chosen step's directory, or "" if none is chosen and the path is no run's root.
/// `roots` are the hosts' directories of one path.
std::string choose_step(const ToolContext& context, const Stores& roots, const StepChoice& choice);

void pin_steps(const ToolContext& context, const Stores& roots,
               const std::vector<std::int64_t>& steps, bool is_pinned, bool has_all_hosts);

/// Nothing is deleted unless all of them can be. A step with files on hosts that are not among the
/// roots would be left half there, and so is refused, unless the caller says that it
/// `has_all_hosts`.
void delete_steps(const ToolContext& context, const Stores& roots,
                  const std::vector<std::int64_t>& steps, bool has_all_hosts);

}  // namespace shardkeep
