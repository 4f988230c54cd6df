// The one history of a run that has two tiers: a local directory on each host, and the root.
//
// Both are laid out as any run's root is. A step has the same id in both, and ids rise through both
// together, so the usual rules (history.h) apply to their steps and notes as one. Nothing here
// touches storage.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "manager/history.h"

namespace shardkeep {

/// What the writer of the local tier has to know besides what it finds there.
struct BeyondLocal {
  /// The root's steps and notes, as they were last seen.
  History root = {};
  std::vector<Note> root_notes = {};
  /// The save id of each local step that cannot be loaded, as its files are lost or damaged.
  std::set<std::string> unusable = {};
};

struct TieredHistory {
  /// Of each number, the later save in either tier.
  History all;
  /// The local notes, and those of the root that tell of the run's history.
  std::vector<Note> notes;
  /// The local steps alone. Those that are not on the run's live line count as abandoned.
  History local;
};

/// `steps` and `notes` are what the local directories show.
TieredHistory merge_tiers(std::vector<Step> steps, const std::vector<Note>& notes,
                          const BeyondLocal& beyond);

/// Brings TieredHistory::all up to date with a later history of the root. It needs no records, and
/// so any rank can do it.
History with_later_root(const History& all, const History& root);

}  // namespace shardkeep
