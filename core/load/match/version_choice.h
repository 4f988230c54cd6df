// Which version a load takes of state that differed between the ranks that saved it. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// Whose version the caller wants wherever a rank has none of its own: a rank of the job that
/// saved, or kLowestRank. Nothing if the caller has not said.
using FromRank = std::optional<int>;
inline constexpr int kLowestRank = -1;

/// The versions of one node of the kind Differs. Its arguments must outlive it.
class Versions {
 public:
  Versions(const Manifest& manifest, const TreeIndex& tree, int node)
      : manifest_(&manifest), tree_(&tree), node_(node) {}

  /// The version that `rank` saved. kNone if it saved none, or several because its devices
  /// differed.
  [[nodiscard]] int saved_by(int rank) const;

  /// Whether a version is above limits::kSmallBytes, so that no load takes another rank's unasked.
  [[nodiscard]] bool are_large() const;

  /// The version for a rank that has none of its own: the chosen rank's, or else the lowest rank's
  /// if they are small. kNone if they are large, and `choice` names none of them.
  [[nodiscard]] int substitute(const FromRank& choice) const;

  /// The message for a substitute() that is kNone.
  [[nodiscard]] std::string explain_choice(const FromRank& choice) const;

 private:
  /// The stored bytes of a subtree, counting only the largest of any versions in it.
  [[nodiscard]] std::int64_t bytes_below(int node) const;

  const Manifest* manifest_;
  const TreeIndex* tree_;
  int node_;
};

/// The warning for a load that takes the lowest rank's version of these keys unasked.
std::string lowest_rank_warning(const Manifest& manifest, const std::vector<std::string>& keys);

/// Whether `boxes` cover exactly the parts of a stored tensor that `rank` held. They may repeat,
/// but must not otherwise overlap.
bool are_boxes_held(const Manifest& manifest, int array, int rank, std::vector<Box> boxes);

}  // namespace shardkeep
