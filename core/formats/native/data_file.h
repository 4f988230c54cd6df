// A native data file: items back to back, then an index with a checksum for every block of every
// piece. An item is a piece within the zip that stock readers expect. See docs/format.md.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/torch/item_writer.h"
#include "geometry/view.h"
#include "manifest/manifest.h"
#include "store/store.h"

namespace shardkeep {

/// Where a piece lies in its file, framing included.
struct Item {
  PieceId id;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  bool operator==(const Item&) const = default;
  static auto fields(auto& self) { return std::tie(self.id, self.offset, self.bytes); }
};

/// For each data file, its items in order.
using PlacedItems = std::vector<std::vector<Item>>;

/// Computes where all items will lie, so that DCP's index can be built ahead of the data.
PlacedItems place_items(const Manifest& manifest);

/// The size of the file that holds these pieces in this order, before any padding.
std::int64_t data_file_bytes(const Manifest& manifest, const std::vector<PieceId>& pieces);

/// A file that is durable, as its writer reports it.
struct WrittenFile {
  int number = 0;
  std::int64_t size = 0;
  std::int64_t index_offset = 0;
  std::uint32_t index_crc = 0;
  std::vector<Item> items = {};
  /// The CRC-32 of each item's piece.
  std::vector<std::uint32_t> piece_crcs = {};
  /// The CRC-32 of the whole file, with which a copy of it is checked.
  std::uint32_t crc = 0;
  /// See DataFile::content.
  std::optional<Fingerprint> content = {};
};

/// Writes one data file, on one thread. Elements are copied to a buffer, and checksummed and
/// written from there, so the checksums hold even if another thread changes the tensor meanwhile.
class DataFileWriter {
 public:
  /// Creates file `number`. `on_progress` is told each time that the store has taken some bytes.
  DataFileWriter(Store& store, const Manifest& manifest, int number, const FilePlan& plan,
                 std::function<void(std::int64_t)> on_progress);

  /// Appends a piece, which `source` contains. Or `source` is a box within the piece, whose
  /// elements come next in row-major order. Pieces must come in ascending order. Once
  /// `cancelled` is set, this returns early, and the writer must not be used further.
  void add(PieceId id, const View& source, const std::atomic<bool>& cancelled);

  /// Appends the index, and makes the file durable.
  WrittenFile finish();

 private:
  /// How far the piece that is being written has come.
  struct OpenPiece {
    std::int64_t item_offset = 0;
    std::int64_t done_bytes = 0;
    /// The CRCs of its whole blocks together, and of the block that has been begun.
    std::uint32_t crc = 0;
    std::uint32_t block_crc = 0;
  };

  /// Appends what `source` has of a piece, and records the CRC of each block.
  void add_elements(PieceId id, const View& source, const std::atomic<bool>& cancelled);
  void add_bytes(std::string_view bytes);
  /// Claims up to `wanted` bytes of the buffer, which the caller fills.
  MutableBytes room(std::int64_t wanted);
  void flush();

  Store* store_;
  const Manifest* manifest_;
  std::unique_ptr<FileWriter> file_;
  std::function<void(std::int64_t)> on_progress_;
  Buffer buffer_{limits::kWriteBytes};
  std::int64_t buffered_ = 0;
  WrittenFile written_;
  OpenPiece piece_;
  TensorFrames frames_;
  std::string framing_;  // reused for each item, to spare an allocation
  // The two parts of the index so far.
  std::string records_;
  std::string block_crcs_;
};

/// The index of one data file, checked against the manifest.
class FileIndex {
 public:
  /// Parses the index of file `number`. Throws ErrorCode::Damaged if it is wrong in any way.
  FileIndex(const Manifest& manifest, int number, Bytes stored);

  /// Where a piece lies. Throws ErrorCode::Damaged if the file lacks it. The result borrows its
  /// checksums from this index.
  [[nodiscard]] Placement find(const Manifest& manifest, PieceId id) const;

 private:
  struct Piece {
    PieceId id;
    std::int64_t offset = 0;      // of the elements
    std::size_t first_block = 0;  // in `block_crcs_`
  };

  int number_;
  std::vector<Piece> pieces_;
  std::vector<std::uint32_t> block_crcs_;
};

}  // namespace shardkeep
