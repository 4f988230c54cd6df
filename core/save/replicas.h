// Finds out whether replicas are equal, by a fingerprint of every byte.
//
// Values and small whole tensors often differ between ranks, so they get their fingerprints before
// the plan is made. Of any other shard, only the plan shows whether it has replicas. The shards
// that do are compared then, and if any differ, the save is planned again with a version for each.
#pragma once

#include <utility>
#include <vector>

#include "communication/session.h"
#include "manifest/manifest.h"
#include "save/plan/description.h"

namespace shardkeep {

/// Returns the arrays that get their fingerprints before the plan is made. A rank that `is_alone`
/// has no one to compare tensors with, but the plan still needs the sizes of its values.
std::vector<int> arrays_compared_first(const State& state, bool is_alone);

/// Returns whether this rank holds some box on two devices, and has no fingerprints for it yet.
/// Rank 0 cannot tell this from the description, which lists each box once.
bool has_uncompared_local_replicas(const State& state, const Fingerprints& known);

/// One rank's part in comparing the replicas that a plan has assumed to be equal.
///
/// A fingerprint for each shard would make the messages grow with the tensors. So a rank hashes the
/// fingerprints of all shards that have one holder set into a digest, and rank 0 compares those.
class ReplicaComparison {
 public:
  /// Holder sets, each with its digest. A holder set is listed twice, with two digests, if this
  /// rank's own devices differ.
  using Digests = std::vector<std::pair<int, Fingerprint>>;

  /// Finds the shards of `rank` that need comparing. The plan was made with the fingerprints
  /// `known`, so arrays that have some there are left out.
  ReplicaComparison(const Manifest& plan, const State& state, int rank, const Fingerprints& known);

  /// Returns the state's arrays that have such a shard.
  [[nodiscard]] const std::vector<int>& arrays() const { return arrays_; }

  /// Returns this rank's digests. `taken` must have the fingerprints of arrays().
  [[nodiscard]] Digests digest(const Fingerprints& taken) const;

  /// Collective, in one round. Returns the holder sets in which some replica differs, in ascending
  /// order.
  static std::vector<int> find_differing_holder_sets(Session& session, const Digests& digests);

  /// Copies from `taken` to `known` the fingerprints that the next plan needs: those of the shards
  /// whose holder set is among `differing`.
  void add_fingerprints(const std::vector<int>& differing, const Fingerprints& taken,
                        Fingerprints& known) const;

 private:
  /// A shard of the state that another rank or device holds too.
  struct Replica {
    int array;
    int shard;
    /// The shard's first piece in the plan, which is how the other ranks know it.
    PieceId first_piece;
    int holder_set;
  };

  std::vector<Replica> replicas_;
  std::vector<int> arrays_;
};

}  // namespace shardkeep
