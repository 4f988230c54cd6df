// A team: ranks of a load that want much of the same bytes, and so read each of them only once.
//
//   1. Each rank sketches what it wants, and rank 0 chooses the teams.          team_choice.h
//   2. On a network file system, the ranks time a short read. They share only if it is slow.
//   3. The members of each team connect. If any cannot, all ranks read alone.
//   4. For each batch, the members tell each other what they want, and each
//      works out who reads what.                                                shared_plan.h
//   5. A reader verifies its bytes, and sends each member its boxes.            read_pipeline.h
//
// From step 3 on, a member talks only to its own team, and not through rank 0.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "communication/session.h"
#include "transfer/fetch.h"
#include "transfer/team_choice.h"

namespace shardkeep {

/// Whether the ranks of a load share their reads.
enum class ReadSharing : std::uint8_t {
  /// As SHARDKEEP_SHARE_READS says, and where it pays if that is not set: on a bucket, and between
  /// the hosts of a slow network file system.
  Default,
  Always,
  Never,
};

/// What a rank brings to the forming of teams. The pointers are not null.
struct TeamCandidate {
  Store* store;
  const Manifest* manifest;
  const FileLocations* locations;
  /// Lists what this rank wants. It is not called where that makes no difference.
  std::function<std::vector<Want>()> list_wants;
  std::function<LocatedPiece(PieceId)> locate;
  ReadSharing sharing = ReadSharing::Default;
  /// See machine_identity().
  std::string machine = {};
  /// The budget for buffers, in bytes.
  std::int64_t memory = 0;
};

/// One rank's team, which may be this rank alone. "Collective" here means among the members.
class ReadTeam {
 public:
  /// One distinct message of an all_gather(), and the members that have sent it.
  struct Message {
    MemberSet members = 0;
    std::string text = {};
  };

  /// Collective among all ranks of the session, and so also a barrier. Steps 1 to 3.
  ReadTeam(Session& session, const TeamCandidate& candidate);

  [[nodiscard]] bool is_alone() const { return assignment_.members.empty(); }
  /// The rank at each position. Empty for a rank that is alone.
  [[nodiscard]] const std::vector<int>& members() const { return assignment_.members; }
  [[nodiscard]] int position() const;
  /// The sizes of requests that all members plan with. Requires a team.
  [[nodiscard]] ReadSizes sizes() const;
  /// Whether another rank of this machine reads the same bytes, so that the page cache should keep
  /// them: see FileReader::expect_shared_reads.
  [[nodiscard]] bool shares_page_cache() const { return is_alone() && assignment_.has_neighbour; }

  /// Collective. Every member gets the distinct messages of all, in the order of their senders.
  [[nodiscard]] std::vector<Message> all_gather(const std::string& text) const {
    return all_gather(text, session_->poll());
  }
  /// Collective. The highest of the members' values.
  [[nodiscard]] std::size_t maximum(std::size_t value) const;

 private:
  [[nodiscard]] std::vector<Message> all_gather(const std::string& text, const Poll& poll) const;
  /// Step 3 on this rank. Returns why it has failed, or "".
  [[nodiscard]] std::string try_to_connect() const;

  Session* session_;
  TeamAssignment assignment_;
};

}  // namespace shardkeep
