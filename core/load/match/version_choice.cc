// Chooses among the versions of replicas that differed, and words the messages about them.
#include "load/match/version_choice.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {

int Versions::saved_by(int rank) const {
  const std::vector<int>& versions = tree_->children(node_);
  const auto is_own = [&](int version) { return manifest_->is_held_by(version, rank); };
  return std::ranges::count_if(versions, is_own) == 1 ? manifest_->version_of(versions, rank)
                                                      : kNone;
}

std::int64_t Versions::bytes_below(int node) const {
  const Node& saved = manifest_->nodes[node];
  if (is_leaf(saved.kind)) {
    return Box::whole(manifest_->layout_of(saved.array).shape).elements() *
           manifest_->arrays[saved.array].dtype->size;
  }
  std::int64_t bytes = 0;
  for (const int child : tree_->children(node)) {
    const std::int64_t below = bytes_below(child);
    bytes = std::min(has_versions(saved.kind) ? std::max(bytes, below) : bytes + below,
                     limits::kTensorBytes);
  }
  return bytes;
}

bool Versions::are_large() const { return bytes_below(node_) > limits::kSmallBytes; }

int Versions::substitute(const FromRank& choice) const {
  const std::vector<int>& versions = tree_->children(node_);
  if (choice == kLowestRank) return versions.front();
  const int chosen = choice ? manifest_->version_of(versions, *choice) : kNone;
  return chosen != kNone || are_large() ? chosen : versions.front();
}

std::string Versions::explain_choice(const FromRank& choice) const {
  const std::string finding = concat(in_quotes(dotted_name(manifest_->nodes, node_)),
                                     " differed between its replicas, and was saved in ",
                                     describe_holders(*manifest_, tree_->children(node_)));
  if (choice) {
    return concat(finding, ", none of them by rank ", *choice, advice(Advice::ChooseSavedRank));
  }
  return finding +
         "; on the layout that saved it each rank gets its own, and here you have to choose" +
         advice(Advice::ChooseVersion, ": ");
}

std::string lowest_rank_warning(const Manifest& manifest, const std::vector<std::string>& keys) {
  return concat(short_list(keys), " differed between the ranks that saved them, in a world of ",
                manifest.world_size,
                "; ranks without a version of their own get the lowest rank's");
}

bool are_boxes_held(const Manifest& manifest, int array, int rank, std::vector<Box> boxes) {
  const Layout& layout = manifest.layout_of(array);
  const auto is_held = [&](int piece) {
    return std::ranges::binary_search(manifest.holder_sets[layout.holders[piece]], rank);
  };
  std::int64_t elements = 0;
  for (int piece = 0; piece < layout.pieces.size(); ++piece) {
    if (is_held(piece)) elements += layout.pieces.elements(piece);
  }
  // Boxes that touch only held pieces cover them all if they have as many elements.
  std::ranges::sort(boxes);
  boxes.erase(std::ranges::unique(boxes).begin(), boxes.end());
  for (const Box& box : boxes) {
    if (!lies_within(box, layout.shape) || !std::ranges::all_of(layout.pieces.within(box), is_held))
      return false;
    elements -= box.elements();
  }
  return elements == 0;
}

}  // namespace shardkeep
