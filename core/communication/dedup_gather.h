// A gather in which equal parts travel once. Most ranks of a job describe nearly the same state.
#pragma once

#include <string>
#include <tuple>
#include <utility>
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

  // Session::gather_deduplicated() gets the same result in the steps below. A rank's "own parts"
  // are those of its message that no lower rank has, given as positions in the message.

  /// What each rank sends first.
  struct Offer {
    /// The fingerprints of all its parts, joined.
    std::string digest;
    /// The parts that it expects to be its own, each after its position, in ascending order.
    std::vector<std::pair<int, std::string>> parts = {};

    /// Positions that the message lacks are ignored.
    static Offer of(const Parts& message, const std::vector<int>& positions);
    static auto fields(auto& self) { return std::tie(self.digest, self.parts); }
  };

  /// On rank 0: fills `by_rank` from all ranks' digests, and returns each rank's own parts.
  std::vector<std::vector<int>> find_own_parts(const std::vector<Offer>& offers);
  /// On rank 0: fills `parts` from the offers, if they have all own parts. Returns whether they do.
  bool take_offered(std::vector<Offer> offers, const std::vector<std::vector<int>>& own_parts);
  /// On rank 0, otherwise: fills `parts` from each rank's own parts, which it has then sent.
  void receive(std::vector<Parts> sent);

  /// The own parts of all ranks, as one short message for them all, and one rank's out of that.
  static std::string pack_own_parts(const std::vector<std::vector<int>>& own_parts);
  static std::vector<int> unpack_own_parts(const std::string& packed, int rank);
};

}  // namespace shardkeep
