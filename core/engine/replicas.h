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
Fingerprint fingerprint(const View& shard, bool in_full);

struct EarlyComparison {
  bool in_full = false;
  /// With no other rank, tensors have nothing to be compared with.
  bool is_alone = false;
  std::int64_t wave_bytes = 0;
};

/// For Holdings::fingerprints.
std::vector<std::optional<Fingerprint>> fingerprint_early(State& state, Stager* stager,
                                                          const EarlyComparison& how,
                                                          const Poll& poll);

/// One replica of a shard, which is known by its first piece.
struct Replica {
  PieceId id;
  std::uint32_t crc = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.crc); }
};

/// From each rank's replicas: for each array in which some differ, "'w' (ranks 0, 2)".
std::vector<std::string> find_differing(const Manifest& manifest,
                                        const std::vector<std::vector<Replica>>& by_rank);

}  // namespace shardkeep
