// Proves that replicas are equal, or finds that they are not, by a fingerprint of every byte.
//
// Values and small whole tensors often differ between ranks, so they get their fingerprints before
// the plan is made. Of any other shard, only the plan shows whether it has replicas. Those that do
// are compared then, and if any differ, the save is planned again with a version for each.
#pragma once

#include <utility>
#include <vector>

#include "communication/session.h"
#include "manifest/manifest.h"
#include "save/plan/description.h"
#include "state/staging.h"

namespace shardkeep {

/// Takes the fingerprints of a state's shards, wherever they lie. Its arguments must outlive it.
class Fingerprinter {
 public:
  /// `batch_bytes` bounds what is staged at once, of arrays that their device cannot hash.
  Fingerprinter(const State& state, Stager* stager, std::int64_t batch_bytes, Poll poll)
      : state_(&state), stager_(stager), batch_bytes_(batch_bytes), poll_(std::move(poll)) {}

  /// Fingerprints for all shards of these arrays, and for no others.
  [[nodiscard]] Fingerprints take(const std::vector<int>& arrays) const;

 private:
  void take_on_device(const std::vector<int>& arrays, Fingerprints& out) const;
  void take_on_host(const std::vector<int>& arrays, Fingerprints& out) const;

  const State* state_;
  Stager* stager_;
  std::int64_t batch_bytes_;
  Poll poll_;
};

/// The arrays that get their fingerprints before the plan is made. A rank that `is_alone` has no
/// one to compare tensors with, but the plan still needs the sizes of its values.
std::vector<int> arrays_compared_first(const State& state, bool is_alone);

/// Whether this rank holds some box twice, on two devices, and has not yet compared the two.
bool has_uncompared_copies(const State& state, const Fingerprints& known);

/// One rank's part in comparing the replicas that a plan has taken for equal without proof.
class ReplicaComparison {
 public:
  /// For each group of holders, a fingerprint of all that this rank has in common with just that
  /// group. A group is there twice if this rank's own devices differ.
  using Digests = std::vector<std::pair<int, Fingerprint>>;

  /// `known` are the fingerprints that the plan was made with.
  ReplicaComparison(const Manifest& plan, const State& state, int rank, const Fingerprints& known);

  /// The state's arrays that have a replicated shard.
  [[nodiscard]] const std::vector<int>& arrays() const { return arrays_; }

  /// `taken` has the fingerprints of arrays().
  [[nodiscard]] Digests digest(const Fingerprints& taken) const;

  /// Collective, in one round whose messages do not grow with the tensors. Returns the groups of
  /// holders in which some replica differs, in ascending order.
  static std::vector<int> find_divided_groups(Session& session, const Digests& own);

  /// Adds to `known` the fingerprints that a new plan needs: those of the shards in these groups.
  void report(const std::vector<int>& divided, const Fingerprints& taken,
              Fingerprints& known) const;

 private:
  struct Replica {
    int array;  // of the state
    int shard;
    /// The other ranks know the shard by its first piece.
    PieceId first_piece;
    int group;
  };

  std::vector<Replica> replicas_;
  std::vector<int> arrays_;
};

}  // namespace shardkeep
