// Matches the state that a load is to fill (the target) with the saved tree, on one rank.
//
// Everything in load/match/ is pure: it does no I/O and runs no rounds, and so includes nothing of
// store/ or communication/. The folder's parts, in the order in which a load uses them:
//
//   selection       applies select, exclude and rename (pattern.h) to the saved tree
//   parameters      pairs the parameters of a live optimizer with those of the saved one
//   match           walks both trees, and plans the tree that the load returns
//     tree_pair       which saved node a key of the target stands for (wrappers.h)
//     compatibility   whether a node of the target is filled, replaced or refused
//     version_choice  which version to take of replicas that differed
//   match_report    decides, from the mismatches of all ranks, whether the load goes ahead
//   aliases         finds the targets that share memory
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
enum class PerRankPolicy : std::uint8_t {
  Refuse,
  Skip,  // leave the target as it is
  All,   // replace the target with a list of the values of all ranks
};

struct MatchOptions {
  /// The state may have keys that the checkpoint lacks.
  bool ignores_missing = false;
  /// The checkpoint may have keys that no rank asks for.
  bool ignores_unexpected = false;
  /// A tensor may have another dtype than the saved one, and is then converted.
  bool cast = false;
  PerRankPolicy per_rank = PerRankPolicy::Refuse;
  FromRank from_rank = {};
  Policy policy = Policy::native();
  /// Whether to list the top-level subtrees that the state leaves out, in Mismatches::not_chosen.
  bool lists_all = false;
};

/// A node of the tree that the load returns.
struct ResultNode {
  /// Its `array` is the stored array to read. A leaf without one keeps what the target has.
  Node node = {};
  /// The node of the target that stands at this place, if any.
  int target = kNone;
  /// Whether the target's own object is filled. Otherwise a new object replaces it.
  bool in_place = false;
  /// The saved node that a tensor is filled from, or that a new object is built from.
  int saved = kNone;
};

/// What one rank, or all together, found wrong or doubtful in a match.
struct Mismatches {
  /// A sentence for each entry that cannot be loaded.
  std::vector<std::string> errors;
  /// The dotted name of the entry that the first of `errors` is about.
  std::string first_error_key;
  /// The dotted names that the state has and the checkpoint lacks.
  std::vector<std::string> missing;
  /// A phrase for each tensor that the framework will cast unasked: "'w' from float32 to float16".
  std::vector<std::string> cast;
  /// The dotted name of the tensor that the first of `cast` is about.
  std::string first_cast_key;
  /// The names, in quotes, of which this rank gets the lowest rank's version unasked.
  std::vector<std::string> from_lowest_rank;
  /// The names, in quotes, that go back by rank number although keys have moved between ranks.
  std::vector<std::string> by_number;
  /// The dotted names of PerRank state that is left as it is.
  std::vector<std::string> skipped;
  /// The saved leaves that this rank does not ask for. Another rank may yet do so.
  std::vector<int> passed_over;
  /// The same for leaves of top-level subtrees, which a state may leave out.
  std::vector<int> not_chosen;
  /// The exclusions that apply to keys of the state which the checkpoint lacks.
  std::vector<std::string> used_exclusions;
  /// Whether the state asks for any leaf that was saved.
  bool has_match = false;
  /// Whether anything is missing but the moments of parameters that are new to their optimizer.
  bool misses_more_than_moments = false;

  void add_error(const std::string& key, const std::string& message) {
    if (errors.empty()) first_error_key = key;
    errors.push_back(message);
  }

  static auto fields(auto& self) {
    return std::tie(self.errors, self.first_error_key, self.missing, self.cast, self.first_cast_key,
                    self.from_lowest_rank, self.by_number, self.skipped, self.passed_over,
                    self.not_chosen, self.used_exclusions, self.has_match,
                    self.misses_more_than_moments);
  }
};

/// How the layout differs from the one that saved. No rank can tell that by itself, so each reports
/// what its first match shows. If any finds a change, all match again, knowing what all have found.
struct LayoutChanges {
  /// At the saved world size, a rank asks for a key that only other ranks saved, as it does after
  /// pipeline stages have moved.
  bool has_moved_keys = false;
  /// Such a key is a tensor, and the rank also no longer asks for a tensor that it saved.
  bool has_moved_tensors = false;
  /// An object has taken saved keys unasked, which another rank's state may have itself.
  bool has_handed_keys = false;
  /// The nodes of the kind Differs that are now cut in another way, in ascending order.
  std::vector<int> resharded = {};

  static auto fields(auto& self) {
    return std::tie(self.has_moved_keys, self.has_moved_tensors, self.has_handed_keys,
                    self.resharded);
  }
};

/// The outcome of one rank's match.
struct Match {
  /// The tree that the load returns, each node after its parent.
  std::vector<ResultNode> result;
  Mismatches mismatches;
  LayoutChanges changes;
  /// For each saved node, whether this rank takes it.
  std::vector<bool> asked;
  /// For each saved node, whether this rank takes it for a key that its state has itself.
  std::vector<bool> claimed;
  /// For each node of the target, the saved node that it stands for, or kNone.
  std::vector<int> counterparts;
};

/// The rank that loads, and what it knows of the others.
struct Loader {
  int rank = 0;
  int world_size = 1;
  // For a second match, the union over all ranks of these fields of their first:
  LayoutChanges changes = {};
  std::vector<bool> claimed = {};
};

/// Matches `target` with the saved tree. A target without nodes asks for the whole tree.
///
/// What does not fit is recorded for check_match(), so that one error can list all of it. The only
/// failure that is thrown is for a stored tensor of an unknown dtype.
Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options);

}  // namespace shardkeep
