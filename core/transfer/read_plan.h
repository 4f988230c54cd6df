// Which bytes of which files fill the wanted boxes.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "manifest/manifest.h"
#include "geometry/view.h"

namespace shardkeep {

/// A stored piece whose placement has the form Elements.
struct Source {
  PieceId id;
  const Box* box;
  const Placement* placement;

  /// Whether its extent is just its elements, in row-major order.
  [[nodiscard]] bool is_packed() const;
};

/// Memory that is to get the elements which it has in common with a piece.
struct Want {
  Source source;
  const View* view;
};

struct FileRange {
  int file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.file, self.offset, self.bytes); }
};

/// One request to the storage.
struct Read {
  /// Whole blocks of one piece: bytes [begin, end) of its extent.
  struct Span {
    Source source;
    std::int64_t begin;
    std::int64_t end;
    std::vector<const View*> targets;
  };

  FileRange range;
  std::vector<Span> spans;
  /// If set, the range is one span that belongs here as it is, with no buffer between.
  std::byte* in_place = nullptr;
};

struct ReadSizes {
  std::int64_t request = limits::kReadBytes;
  /// Ranges so close are read as one.
  std::int64_t gap = limits::kReadGapBytes;
  /// A range so large is worth a request of its own, if that spares it a copy.
  std::int64_t in_place = limits::kInPlaceReadBytes;
};

/// The pieces of an array that have elements in `box`.
std::vector<PieceId> pieces_within(const Manifest& manifest, int array, const Box& box);

/// Throws, naming every range that is lost, unless the pieces of these arrays tile them.
void require_whole_arrays(const Manifest& manifest, const std::set<int>& arrays);

/// Reads only blocks that hold wanted elements, each once, and joins those that lie close.
std::vector<Read> plan_reads(const std::vector<Want>& wants, std::int64_t block_bytes,
                             const ReadSizes& sizes = {});

}  // namespace shardkeep
