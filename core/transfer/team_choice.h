// Finds the ranks that want the same bytes, and groups them into teams. It does no I/O.
//
// A list of all that each rank wants would swamp rank 0. So a rank sends a MinHash sketch: the few
// lowest hashes of the cells that it wants. Two ranks have about the same share of their sketches
// in common as of their bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

#include "transfer/shared_plan.h"

namespace shardkeep {

/// What one rank says of its load.
struct ReadInterest {
  enum class Wish : std::uint8_t { ReadAlone, ShareIfStorageIsSlow, Share };

  Wish wish = Wish::ReadAlone;
  /// A hash of the machine's identity.
  std::uint32_t machine = 0;
  std::int64_t bytes = 0;
  /// In ascending order.
  std::vector<std::uint64_t> sketch = {};
  /// The sizes of requests that suit this rank, if it shares.
  std::int64_t request_bytes = 0;
  std::int64_t gap_bytes = 0;

  static auto fields(auto& self) {
    return std::tie(self.wish, self.machine, self.bytes, self.sketch, self.request_bytes,
                    self.gap_bytes);
  }
};

/// What rank 0 answers to one rank.
struct TeamAssignment {
  /// The ranks of its team, in ascending order. Empty if it reads alone.
  std::vector<int> members = {};
  /// The smallest sizes of any member.
  std::int64_t request_bytes = 0;
  std::int64_t gap_bytes = 0;
  /// Whether another rank of its machine wants much of the same bytes.
  bool has_neighbour = false;
  /// Whether the job has any team. All ranks get the same.
  bool has_job_teams = false;
  /// Whether the teams are to share only if a timed read is slow. All ranks get the same.
  bool depends_on_timing = false;

  static auto fields(auto& self) {
    return std::tie(self.members, self.request_bytes, self.gap_bytes, self.has_neighbour,
                    self.has_job_teams, self.depends_on_timing);
  }
};

/// Sets `bytes` and `sketch` for these wants. `locate` gives each piece's place.
ReadInterest sketch_wants(const std::vector<Want>& wants,
                          const std::function<LocatedPiece(PieceId)>& locate,
                          std::int64_t block_bytes);

/// The answers to all ranks. A team has limits::kTeamRanks members at most. Where more ranks than
/// that want the same, those of one machine stay together.
std::vector<TeamAssignment> choose_teams(const std::vector<ReadInterest>& interests);

}  // namespace shardkeep
