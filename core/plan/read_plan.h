// Which bytes of which files fill the wanted boxes.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "format/data_file.h"
#include "format/manifest.h"
#include "geometry/view.h"

namespace shardkeep {

/// A box of a stored array, and the memory that it is wanted in.
struct Want {
  int array;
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
  /// Whole blocks of one piece: bytes [begin, end) of its elements.
  struct Span {
    const FileIndex::Piece* piece;
    std::int64_t begin;
    std::int64_t end;
    std::vector<const View*> targets;
  };

  FileRange range;
  std::vector<Span> spans;
  /// If set, the range is one span that belongs here as it is, with no buffer between.
  std::byte* in_place = nullptr;
};

using FileIndexes = std::map<int, FileIndex>;

/// Reads no view's address, so it can come before staging.
std::set<int> files_needed(const Manifest& manifest, const std::vector<Want>& wants);

/// Reads only blocks that hold wanted elements, each once, and joins those that lie close.
std::vector<Read> plan_reads(const Manifest& manifest, const FileIndexes& indexes,
                             const std::vector<Want>& wants);

}  // namespace shardkeep
