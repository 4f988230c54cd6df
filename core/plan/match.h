// Pairs the state that a load is to fill with the saved tree. No data is read or changed.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "format/manifest.h"
#include "plan/state.h"

namespace shardkeep {

/// What to do with PerRank state when this rank has none of its own in the checkpoint.
enum class PerRankPolicy : std::uint8_t { Refuse, Skip, All };

struct MatchOptions {
  /// Keys may go unmatched on either side.
  bool partial = false;
  bool cast = false;
  PerRankPolicy per_rank = PerRankPolicy::Refuse;
  /// As stock DCP, but with a warning: cast, and pass over saved keys that nobody asks for.
  bool lenient = false;
  /// With `lenient`: those warnings are errors.
  bool strict = false;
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
};

/// What one rank found wrong or doubtful. Texts are ready for a message, but `missing` has
/// bare dotted names.
struct Findings {
  std::vector<std::string> errors;
  std::vector<std::string> missing;
  std::vector<std::string> cast;
  std::vector<std::string> from_lowest_rank;
  /// Keys that go back by rank number although the ranks are rearranged.
  std::vector<std::string> by_number;
  /// Saved nodes that this rank passes over. Another rank may yet ask for them.
  std::vector<int> passed_over;
  /// The same, where leaving them out is a choice and no mistake.
  std::vector<int> not_chosen;
  /// Whether it asks, by key, for a node that only other ranks saved.
  bool has_moved = false;
  /// Whether it asks for any leaf that was saved.
  bool has_match = false;

  static auto fields(auto& self) {
    return std::tie(self.errors, self.missing, self.cast, self.from_lowest_rank, self.by_number,
                    self.passed_over, self.not_chosen, self.has_moved, self.has_match);
  }
};

struct Match {
  std::vector<ResultNode> result;
  Findings findings;
  /// For each saved node, whether this rank asks for it.
  std::vector<bool> asked;
};

struct Loader {
  int rank = 0;
  int world_size = 1;
  /// Set once any rank has moved: the keys are then spread over the ranks in a new way.
  bool is_rearranged = false;
};

/// A `target` without nodes asks for the whole saved tree.
Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options);

}  // namespace shardkeep
