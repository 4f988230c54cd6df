// Plans the reads of a team so that each stored block has one reader. It does no I/O.
//
// A piece is cut into cells of a few blocks, and a file into stripes of one request's size. The
// members that want a cell take turns, stripe by stripe, to read it. That rule needs to know only
// who wants this one cell. So each member plans just its own part, and the parts agree.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "transfer/read_plan.h"

namespace shardkeep {

/// A box within a stored piece that a rank wants. A list of wants is sorted, and has no repeats.
struct Want {
  PieceId id;
  Box part;

  auto operator<=>(const Want&) const = default;
  static auto fields(auto& self) { return std::tie(self.id, self.part); }
};

/// Sorts the list, and removes repeats.
void normalize(std::vector<Want>& wants);
std::vector<Want> wants_of(const std::vector<CopyRequest>& copies);
/// Calls `visit` with the wants of each piece in turn.
void for_each_wanted_piece(const std::vector<Want>& wants,
                           const std::function<void(std::span<const Want>)>& visit);

/// The cells of one piece's extent. A compressed piece is one cell, as it is read only whole.
class Cells {
 public:
  Cells(const LocatedPiece& piece, std::int64_t block_bytes);

  /// The bytes of the extent that a cell covers.
  [[nodiscard]] std::int64_t begin(std::int64_t cell) const { return cell * cell_bytes_; }
  [[nodiscard]] std::int64_t end(std::int64_t cell) const;
  /// The runs of whole blocks that hold these wants, as ascending ranges of bytes.
  [[nodiscard]] std::vector<ByteRange> ranges_of(std::span<const Want> wants) const;
  /// The numbers of the cells that hold any of these wants, in ascending order.
  [[nodiscard]] std::vector<std::int64_t> touched_by(std::span<const Want> wants) const;
  [[nodiscard]] std::int64_t containing(std::int64_t byte) const { return byte / cell_bytes_; }

 private:
  LocatedPiece piece_;
  std::int64_t block_bytes_;
  std::int64_t cell_bytes_;
};

/// A set of a team's members, with a bit for each position in the team.
using MemberSet = std::uint64_t;

inline bool has_member(MemberSet set, int position) {
  return ((set >> static_cast<unsigned>(position)) & 1U) != 0;
}

/// One list of wants, and the members that have it. Replicas have the same.
struct WantList {
  MemberSet members = 0;
  std::vector<Want> wants = {};
};

/// One request to the storage, as a member that wants some of its bytes sees it.
struct SharedRead {
  /// The spans are the same for all who want it, but their targets are this member's own.
  Read read;
  MemberSet wanters = 0;
  /// The position of the member that makes the request.
  int reader = 0;
};

/// The reads that serve `copies`, which are those of the member at `position`. All members must
/// pass the same `lists` and `sizes`. The reads that two members have in common then come in the
/// same order for both, and that is one order for the whole team.
std::vector<SharedRead> plan_shared_reads(const std::vector<CopyRequest>& copies, int position,
                                          const std::vector<WantList>& lists,
                                          std::int64_t block_bytes, const ReadSizes& sizes);

/// What the reader of some bytes sends to a member.
struct MessageLayout {
  /// Some elements of a span, packed in row-major order. With no box, the span's bytes as stored.
  struct Part {
    const Read::Span* span;
    std::optional<Box> box;
    std::int64_t offset;
  };

  /// True if the message is the read's whole range, which spares the reader a copy.
  bool is_whole_range = false;
  std::vector<Part> parts = {};
  std::int64_t bytes = 0;

  /// The message for a member that has these wants.
  static MessageLayout of(const Read& read, const std::vector<Want>& wants);
};

}  // namespace shardkeep
