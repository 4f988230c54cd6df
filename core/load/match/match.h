// Pairs the state that a load is to fill with the saved tree. No data is read or changed.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "load/match/version_choice.h"
#include "manifest/manifest.h"
#include "state/policy.h"
#include "state/state.h"

namespace shardkeep {

/// What to do with PerRank state when this rank has none of its own in the checkpoint.
enum class PerRankPolicy : std::uint8_t { Refuse, Skip, All };

struct MatchOptions {
  /// The state may have keys that the checkpoint lacks.
  bool ignores_missing = false;
  /// The checkpoint may have keys that no rank asks for.
  bool ignores_unexpected = false;
  bool cast = false;
  PerRankPolicy per_rank = PerRankPolicy::Refuse;
  FromRank from_rank = {};
  Policy policy = Policy::native();
  /// Whether to list the top-level subtrees that the state leaves out.
  bool lists_all = false;
};

/// A node of the tree that the load returns. Its `array` is the stored array to read; a leaf
/// without one keeps what the target has.
struct ResultNode {
  Node node;
  /// The node of the given state that stands at this place, if any.
  int target = kNone;
  /// Whether the target's own object is filled, or else replaced.
  bool in_place = false;
  /// The saved node that it comes from, if any.
  int saved = kNone;
};

/// What one rank found wrong or doubtful. Texts are ready for a message, but `missing` has
/// bare dotted names.
struct Mismatches {
  std::vector<std::string> errors;
  std::vector<std::string> missing;
  std::vector<std::string> cast;
  std::vector<std::string> from_lowest_rank;
  /// Keys that go back by rank number although the ranks are rearranged.
  std::vector<std::string> by_number;
  /// The dotted names of PerRank state that is left as it is.
  std::vector<std::string> skipped;
  /// Saved nodes that this rank passes over. Another rank may yet ask for them.
  std::vector<int> passed_over;
  /// The same, where leaving them out is a choice and no mistake.
  std::vector<int> not_chosen;
  /// The exclusions that apply to keys of the state which the checkpoint lacks.
  std::vector<std::string> used_exclusions;
  /// Whether it asks for any leaf that was saved.
  bool has_match = false;
  /// Whether anything is missing but the moments of parameters that are new to their optimizer.
  bool misses_more_than_moments = false;

  static auto fields(auto& self) {
    return std::tie(self.errors, self.missing, self.cast, self.from_lowest_rank, self.by_number,
                    self.skipped, self.passed_over, self.not_chosen, self.used_exclusions,
                    self.has_match, self.misses_more_than_moments);
  }
};

/// How the layout differs from the one that saved. Each rank finds some of it in a first match. If
/// any does, all match again, knowing what all have found.
struct LayoutChanges {
  // Whether a rank asks, by key, for what only other ranks saved:
  bool has_moved_keys = false;
  bool has_moved_tensors = false;
  /// Whether an object was handed keys that may be those of another rank's.
  bool has_handed_keys = false;
  /// The nodes of the kind Differs that are now cut in another way, in ascending order.
  std::vector<int> resharded = {};

  static auto fields(auto& self) {
    return std::tie(self.has_moved_keys, self.has_moved_tensors, self.has_handed_keys,
                    self.resharded);
  }
};

struct Match {
  std::vector<ResultNode> result;
  Mismatches findings;
  LayoutChanges changes;
  // For each saved node, whether this rank takes it; and whether its state has that key itself:
  std::vector<bool> asked;
  std::vector<bool> claimed;
  /// For each node of the state, the saved node that it stands for, or kNone.
  std::vector<int> counterparts;
};

struct Loader {
  int rank = 0;
  int world_size = 1;
  // Of all ranks together, from their first match:
  LayoutChanges changes = {};
  std::vector<bool> claimed = {};
};

/// A `target` without nodes asks for the whole saved tree.
Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options);

}  // namespace shardkeep
