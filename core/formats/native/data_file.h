// A data file: items back to back, then an index with a checksum for every block of every piece.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "manifest/manifest.h"
#include "formats/torch/item_writer.h"
#include "geometry/view.h"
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

using PlacedItems = std::vector<std::vector<Item>>;

/// For each file, where its items will lie. This lets DCP's index be built ahead of the data.
PlacedItems place_items(const Manifest& manifest);

/// The size of the file that holds these pieces in this order, before any padding.
std::int64_t data_file_bytes(const Manifest& manifest, const std::vector<PieceId>& pieces);

/// A file that is durable, as its writer reports it.
struct WrittenFile {
  int number = 0;
  std::int64_t size = 0;
  std::int64_t index_offset = 0;
  std::uint32_t index_crc = 0;
  std::vector<Item> items;
  /// Of all its bytes. Only if it will be copied to another host, which checks the copy with this.
  std::uint32_t crc = 0;
};

/// Elements are copied to a buffer, and checksummed and written from there. So the checksums
/// hold even if another thread changes the tensor meanwhile.
class DataFileWriter {
 public:
  /// `on_progress` is called each time that the store has taken some bytes.
  DataFileWriter(Store& store, const Manifest& manifest, int number, const FilePlan& plan,
                 std::function<void()> on_progress);

  /// `source` contains the piece. If `cancelled` is set, the writer must not be used further.
  void add(PieceId id, const View& source, const std::atomic<bool>& cancelled);

  WrittenFile finish();

 private:
  std::uint32_t add_elements(PieceId id, const View& source, const std::atomic<bool>& cancelled);
  void add_bytes(std::string_view bytes);
  MutableBytes room(std::int64_t wanted);
  void flush();

  Store* store_;
  const Manifest* manifest_;
  std::unique_ptr<FileWriter> file_;
  std::function<void()> on_progress_;
  Buffer buffer_{limits::kWriteBytes};
  std::int64_t buffered_ = 0;
  WrittenFile written_;
  TensorFrames frames_;
  std::string framing_;
  std::string records_;
  std::string block_crcs_;
};

/// The index of one data file, checked against the manifest.
class FileIndex {
 public:
  FileIndex(const Manifest& manifest, int number, Bytes stored);

  /// Throws if the file lacks the piece. The result borrows from this index.
  [[nodiscard]] Placement find(const Manifest& manifest, PieceId id) const;

 private:
  struct Piece {
    PieceId id;
    std::int64_t offset = 0;  // of the elements
    std::size_t first_block = 0;
  };

  int number_;
  std::vector<Piece> pieces_;
  std::vector<std::uint32_t> block_crcs_;
};

}  // namespace shardkeep
