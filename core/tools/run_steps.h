// The command's work on a Manager's run: listing, choosing, pinning and deleting its steps.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manager/step_choice.h"
#include "tools/context.h"

namespace shardkeep {

/// The steps of a run, as `shardkeep inspect` shows them.
struct RunListing {
  struct Entry {
    Step step;
    std::string directory;
    /// The size of its data files, or 0 unless it has a native manifest.
    std::int64_t bytes = 0;
    /// Of those, the ones in files that are hard links to another step's.
    std::int64_t shared_bytes = 0;
  };
  /// The steps in ascending order. Empty if the path is no run's root.
  std::vector<Entry> entries;
  std::optional<std::int64_t> latest;
  std::optional<std::int64_t> best;
  /// The size of all steps' data files, with each shared one counted once.
  std::int64_t stored_bytes = 0;
  /// If the path is a local tier, its root.
  std::optional<std::string> local_tier_of;
  /// Whether the path is the root of a run that has had a local tier.
  bool has_local_tier = false;
};

RunListing list_run(const ToolContext& context, Store& root);

/// The name of the chosen step's directory, or "" if none is chosen and the path is no run's root.
/// `roots` are the hosts' directories of one path. Throws if the run has no such step.
///
/// A step stands for its checkpoint even if a model was exported into its directory. So once a step
/// is chosen, `context` prefers checkpoints, unless the user has a preference.
std::string choose_step(ToolContext& context, const Stores& roots, const StepChoice& choice);

/// The directories of the last `count` steps of a run's live line, the oldest first. Throws if it
/// has fewer. `context` then prefers checkpoints, as after choose_step().
std::vector<std::string> last_steps(ToolContext& context, const Stores& roots, std::int64_t count);

/// Pins or unpins steps in every root. Nothing changes unless the run has them all. A pin holds
/// while any host has it, so unpinning needs all hosts, as delete_steps() does.
void pin_steps(const ToolContext& context, const Stores& roots,
               const std::vector<std::int64_t>& steps, bool is_pinned, bool has_all_hosts);

/// Deletes steps from every root. Nothing is deleted unless all of them can be. A step with files
/// on hosts that are not among the roots would be left half there, and so is refused, unless the
/// caller says that it `has_all_hosts`.
void delete_steps(const ToolContext& context, const Stores& roots,
                  const std::vector<std::int64_t>& steps, bool has_all_hosts);

}  // namespace shardkeep
