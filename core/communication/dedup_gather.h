// A gather in which equal parts travel once. Most ranks of a job describe nearly the same state.
#pragma once

#include <string>
#include <vector>

namespace shardkeep {

/// The messages of all ranks, each a list of parts. A part that several have is held once.
struct DedupGather {
  using Parts = std::vector<std::string>;

  /// The distinct parts, in the order in which they first appear.
  Parts parts;
  /// Each rank's message, as positions in `parts`.
  std::vector<std::vector<int>> by_rank;

  /// The result for messages that are all at hand.
  static DedupGather of(const std::vector<Parts>& messages);

  // Session::gather_deduplicated() gets the same result in these three steps.

  /// On each rank: the fingerprints of a message's parts, joined.
  static std::string digest(const Parts& message);
  /// On rank 0: fills `by_rank` from all ranks' digests. Returns, for each rank, the positions in
  /// its message of the parts that it must send, because no lower rank has them.
  std::vector<std::vector<int>> choose_senders(const std::vector<std::string>& digests);
  /// On rank 0: fills `parts` from what each rank has sent.
  void receive(std::vector<Parts> sent);
};

}  // namespace shardkeep
