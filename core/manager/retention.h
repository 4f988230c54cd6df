// Which steps of a run are kept.
#pragma once

#include <cstdint>
#include <vector>

#include "manager/history.h"
#include "save/file_reuse.h"

namespace shardkeep {

struct Retention {
  /// How many of the newest steps. Zero keeps all.
  std::int64_t last = 0;
  /// Steps whose number is a multiple of this are kept too. Zero adds none.
  std::int64_t every = 0;
  /// How many of the best steps, by their metric, are kept too.
  std::int64_t best = 0;
  /// Whether abandoned and damaged steps are deleted, as they are from a local tier.
  bool keeps_only_live = false;
  /// A run that keeps more steps than this has an index of them. Only tests change it.
  std::size_t unindexed_steps = limits::kUnindexedSteps;
};

/// The steps that count for retention, the newest first. For torch_xla's manager those are the ones
/// that were saved last, and not the highest.
std::vector<const Step*> counted_steps(const History& history, StepStyle style);

/// What to delete now that `committed` is whole: older steps of the live line, and the run's own
/// unfinished saves below it. Never that step, a pinned one, or one that no manager wrote.
/// Abandoned and damaged steps are deleted only with Retention::keeps_only_live.
std::vector<std::int64_t> choose_expired(const History& history, StepStyle style,
                                         std::int64_t committed, const Retention& retention);

/// The steps whose files the step `added`, which is about to be saved, may share. `history` must
/// have its records.
ReuseSources choose_reuse_sources(const History& history, StepStyle style, Step added,
                                  const Retention& retention);

}  // namespace shardkeep
