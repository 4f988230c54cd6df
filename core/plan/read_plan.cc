#include "plan/read_plan.h"

#include <algorithm>

namespace shardkeep {
namespace {

/// [first, second), in blocks.
using BlockRange = std::pair<std::int64_t, std::int64_t>;

void for_each_wanted_piece(const Manifest& manifest, const std::vector<Want>& wants, auto visit) {
  for (const Want& want : wants) {
    const std::vector<Box>& pieces = manifest.layout_of(want.array).pieces;
    for (int piece = 0; piece < std::ssize(pieces); ++piece) {
      if (const auto part = intersect(pieces[piece], want.view->box)) {
        visit(PieceId{want.array, piece}, *part, want.view);
      }
    }
  }
}

/// The blocks that a part of a piece touches.
class BlockFinder {
 public:
  BlockFinder(const Box& piece, const DType& dtype, std::int64_t block_bytes)
      : piece_(View::packed(piece, dtype, nullptr)), block_bytes_(block_bytes) {}

  void add(const Box& part, std::vector<BlockRange>& out, std::size_t axis = 0,
           std::int64_t start = 0) const {
    // Rows that start no more than a block apart leave no block between them untouched.
    if (axis == part.axes() || piece_.strides[axis] <= block_bytes_) {
      std::int64_t last = start;
      for (; axis < part.axes(); ++axis) {
        start += distance(axis, part.offsets[axis]);
        last += distance(axis, part.end(axis) - 1);
      }
      out.emplace_back(start / block_bytes_, (last / block_bytes_) + 1);
      return;
    }
    for (std::int64_t row = part.offsets[axis]; row < part.end(axis); ++row) {
      add(part, out, axis + 1, start + distance(axis, row));
    }
  }

 private:
  [[nodiscard]] std::int64_t distance(std::size_t axis, std::int64_t position) const {
    return (position - piece_.box.offsets[axis]) * piece_.strides[axis];
  }

  View piece_;
  std::int64_t block_bytes_;
};

std::vector<BlockRange> coalesce(std::vector<BlockRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<BlockRange> joined;
  for (const BlockRange& range : ranges) {
    if (!joined.empty() && range.first <= joined.back().second) {
      joined.back().second = std::max(joined.back().second, range.second);
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

void add_span(const Manifest& manifest, int file, Read::Span span, std::vector<Read>& reads) {
  const FileRange range{file, span.piece->offset + span.begin, span.end - span.begin};
  std::byte* in_place = nullptr;
  if (span.targets.size() == 1 && range.bytes >= limits::kDirectReadBytes) {
    const PieceId id = span.piece->id;
    in_place =
        find_in_place({&manifest.box_of(id), manifest.arrays[id.array].dtype, span.begin, span.end},
                      *span.targets.front());
  }
  if (in_place == nullptr && !reads.empty() && reads.back().in_place == nullptr) {
    FileRange& last = reads.back().range;
    const std::int64_t gap = range.offset - (last.offset + last.bytes);
    if (last.file == file && 0 <= gap && gap <= limits::kReadGapBytes &&
        last.bytes + gap + range.bytes <= limits::kReadBytes) {
      last.bytes += gap + range.bytes;
      reads.back().spans.push_back(std::move(span));
      return;
    }
  }
  reads.push_back({range, {std::move(span)}, in_place});
}

}  // namespace

std::set<int> files_needed(const Manifest& manifest, const std::vector<Want>& wants) {
  std::set<int> files;
  for_each_wanted_piece(manifest, wants,
                        [&](PieceId id, const Box& /*part*/, const View* /*view*/) {
                          files.insert(manifest.file_of(id));
                        });
  return files;
}

std::vector<Read> plan_reads(const Manifest& manifest, const FileIndexes& indexes,
                             const std::vector<Want>& wants) {
  struct Demand {
    std::vector<BlockRange> blocks;
    std::vector<const View*> targets;
  };
  const std::int64_t block = manifest.block_bytes;
  std::map<std::pair<int, PieceId>, Demand> demands;  // by file and piece: the order on disk
  for_each_wanted_piece(manifest, wants, [&](PieceId id, const Box& part, const View* view) {
    Demand& demand = demands[{manifest.file_of(id), id}];
    BlockFinder(manifest.box_of(id), *manifest.arrays[id.array].dtype, block)
        .add(part, demand.blocks);
    demand.targets.push_back(view);
  });

  const std::int64_t step = std::max<std::int64_t>(limits::kReadBytes / block, 1) * block;
  std::vector<Read> reads;
  for (auto& [place, demand] : demands) {
    const auto [file, id] = place;
    const FileIndex::Piece& piece = indexes.at(file).find(id);
    for (const auto& [first, last] : coalesce(std::move(demand.blocks))) {
      const std::int64_t end = std::min(last * block, manifest.piece_bytes(id));
      for (std::int64_t begin = first * block; begin < end; begin += step) {
        add_span(manifest, file, {&piece, begin, std::min(begin + step, end), demand.targets},
                 reads);
      }
    }
  }
  return reads;
}

}  // namespace shardkeep
