// Plans the requests that bring the wanted boxes of stored pieces into memory. It does no I/O.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "geometry/view.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// A stored piece, and where its elements lie. The placement has the form Elements.
struct LocatedPiece {
  PieceId id;
  const Box* box;
  const Placement* placement;

  /// Whether the piece's extent is just its elements, in row-major order.
  [[nodiscard]] bool is_packed() const;
};

/// Asks that `view` get the elements which it has in common with a stored piece.
struct CopyRequest {
  LocatedPiece source;
  const View* view;
};

/// A run of bytes in one of the manifest's data files.
struct FileRange {
  int file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.file, self.offset, self.bytes); }
};

/// One request to the storage, and what is to become of its bytes.
struct Read {
  /// Whole blocks of one piece, which are bytes [begin, end) of its extent, and the memory that
  /// wants elements of them.
  struct Span {
    LocatedPiece source;
    std::int64_t begin;
    std::int64_t end;
    std::vector<const View*> targets;
  };

  FileRange range;
  std::vector<Span> spans = {};
  /// If set, the range is a single span that is read straight to this address, with no copy.
  std::byte* in_place = nullptr;

  /// Where one of the spans begins within the range.
  [[nodiscard]] std::int64_t offset_of(const Span& span) const {
    return span.source.placement->extent.offset + span.begin - range.offset;
  }
};

/// The sizes by which plan_reads() cuts and joins requests, in bytes.
struct ReadSizes {
  /// The largest request, unless one block or one compressed piece is larger.
  std::int64_t request = limits::kReadBytes;
  /// Two ranges with no more than this between them are read as one.
  std::int64_t gap = limits::kReadGapBytes;
  /// A range of at least this size gets a request of its own, if that spares it a copy.
  std::int64_t in_place = limits::kInPlaceReadBytes;
};

/// The pieces of an array that have elements in `box`.
std::vector<PieceId> pieces_within(const Manifest& manifest, int array, const Box& box);

/// Throws, naming the boxes at fault, unless the pieces of these arrays tile them.
void require_whole_arrays(const Manifest& manifest, const std::set<int>& arrays);

/// The bytes of the views' memory that these copies fill.
std::int64_t bytes_filled_by(const std::vector<CopyRequest>& copies);

/// The bytes [first, second) of an extent.
using ByteRange = std::pair<std::int64_t, std::int64_t>;

/// The runs of whole blocks of a piece's extent that hold these boxes within it, in ascending
/// order.
std::vector<ByteRange> find_blocks(const LocatedPiece& source, const std::vector<Box>& parts,
                                   std::int64_t block_bytes);

/// Sorts spans into file order, and joins those that lie close into one read.
std::vector<Read> join_spans(std::vector<Read::Span> spans, const ReadSizes& sizes);

/// The reads that serve `copies`, in file order. Only blocks that hold wanted elements are read,
/// each once, and those that lie close share a request.
std::vector<Read> plan_reads(const std::vector<CopyRequest>& copies, std::int64_t block_bytes,
                             const ReadSizes& sizes = {});

}  // namespace shardkeep
