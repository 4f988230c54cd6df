// Comparing data that should be equal on all who hold it.
//
// Values and whole tensors are compared before planning, so that those which differ can be stored
// per rank. Other shards are compared while they are written, when they are in host memory anyway.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "engine/staging.h"
#include "format/manifest.h"
#include "plan/outline.h"

namespace shardkeep {

/// Of every byte if `in_full` or the shard is small, and otherwise of an evenly spread sample.
/// `part` is the shard or a row-major run of it. Its `bytes` are those that were looked at.
Fingerprint fingerprint(const View& part, const Box& shard, bool in_full);

/// The elements at which the windows of a large shard's sample start.
Dims sample_starts(std::int64_t shard_bytes, std::int64_t element_bytes);

/// From the fingerprints of two runs that follow each other.
Fingerprint join(const Fingerprint& first, const Fingerprint& second);

struct EarlyComparison {
  bool in_full = false;
  /// With no other rank, tensors have nothing to be compared with.
  bool is_alone = false;
  std::int64_t wave_bytes = 0;
  /// Large tensors on a device take part too, so that those which differ can be kept per rank.
  bool keeps_all = false;
};

Fingerprints fingerprint_early(const State& state, Stager* stager, const EarlyComparison& how,
                               const Poll& poll);

/// One replica of a shard, which is known by its first piece.
struct Replica {
  PieceId id;
  std::uint32_t crc = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.crc); }
};

/// Groups of holders, each with a digest of all that a rank has in common with just that group.
using ReplicaDigests = std::vector<std::pair<int, std::uint64_t>>;
ReplicaDigests digest_replicas(const Manifest& manifest, const std::vector<Replica>& replicas);
/// From the digests of all ranks: the groups in which they differ, in ascending order.
std::vector<int> find_divided_groups(ReplicaDigests digests);

/// From each rank's replicas: for each array in which some differ, "'w' (ranks 0, 2)".
std::vector<std::string> find_differing(const Manifest& manifest,
                                        const std::vector<std::vector<Replica>>& by_rank);

}  // namespace shardkeep
