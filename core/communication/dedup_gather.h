#pragma once

#include <string>
#include <vector>

namespace shardkeep {

/// The messages of all ranks, each a list of parts. A part that several have is held once.
struct DedupGather {
  using Parts = std::vector<std::string>;

  /// In the order in which they first appear.
  Parts parts;
  /// For each rank, the numbers of its parts.
  std::vector<std::vector<int>> by_rank;

  static DedupGather of(const std::vector<Parts>& messages);

  // The same in steps, between which only the parts that are new need to travel.
  /// A short stand-in for a message.
  static std::string digest(const Parts& message);
  /// From each rank's digest. Returns for each rank the positions of the parts that it must give.
  std::vector<std::vector<int>> ask(const std::vector<std::string>& digests);
  void take(std::vector<Parts> given);
};

}  // namespace shardkeep
