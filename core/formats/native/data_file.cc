// Places, writes and indexes the items of a data file.
#include "formats/native/data_file.h"

#include <algorithm>
#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

constexpr std::string_view kIndexMagic = "SKIX";
constexpr std::size_t kIndexHeaderBytes = 8;
constexpr std::size_t kRecordBytes = 24;

/// The zip around a piece. Null for a piece that is a whole zip already.
const TensorFrame* frame_of(const Manifest& manifest, PieceId id, TensorFrames& frames) {
  if (manifest.is_pickled(id)) return nullptr;
  return &frames.of(*manifest.arrays[id.array].dtype, manifest.box_of(id).sizes);
}

/// The item of a piece, if it starts at `offset`.
Item place_item(const Manifest& manifest, PieceId id, std::int64_t offset, TensorFrames& frames) {
  const TensorFrame* frame = frame_of(manifest, id, frames);
  return {.id = id,
          .offset = offset,
          .bytes = frame == nullptr ? manifest.piece_bytes(id) : frame->item_bytes(offset)};
}

}  // namespace

PlacedItems place_items(const Manifest& manifest) {
  PlacedItems files(manifest.files.size());
  TensorFrames frames;
  manifest.for_each_piece([&](PieceId id) {
    std::vector<Item>& items = files[manifest.file_of(id)];
    const std::int64_t end = items.empty() ? 0 : items.back().offset + items.back().bytes;
    items.push_back(place_item(manifest, id, end, frames));
  });
  return files;
}

std::int64_t data_file_bytes(const Manifest& manifest, const std::vector<PieceId>& pieces) {
  std::int64_t items = 0;
  std::size_t index = kIndexHeaderBytes;
  TensorFrames frames;
  for (const PieceId id : pieces) {
    items += place_item(manifest, id, items, frames).bytes;
    index += kRecordBytes +
             (sizeof(std::uint32_t) * ceil_div(manifest.piece_bytes(id), manifest.block_bytes));
  }
  return items + static_cast<std::int64_t>(index);
}

DataFileWriter::DataFileWriter(Store& store, const Manifest& manifest, int number,
                               const FilePlan& plan, std::function<void(std::int64_t)> on_progress)
    : store_(&store),
      manifest_(&manifest),
      file_(store.create(data_file_name(manifest.id, number), plan)),
      on_progress_(std::move(on_progress)) {
  written_.number = number;
}

void DataFileWriter::add(PieceId id, const View& source, const std::atomic<bool>& cancelled) {
  const TensorFrame* frame = frame_of(*manifest_, id, frames_);
  const std::int64_t total = manifest_->piece_bytes(id);
  if (piece_.done_bytes == 0) {
    piece_.item_offset = written_.size;
    framing_.clear();
    if (frame != nullptr) frame->append_head(framing_, piece_.item_offset);
    add_bytes(framing_);
    append_as<std::uint32_t>(records_, id.array);
    append_as<std::uint32_t>(records_, id.piece);
    append_as<std::uint64_t>(records_, written_.size);
    append_as<std::uint64_t>(records_, total);
  }
  add_elements(id, source.stored(), cancelled);
  if (piece_.done_bytes < total) return;
  const OpenPiece whole = std::exchange(piece_, {});
  written_.crc = crc32_combine(written_.crc, whole.crc, total);
  written_.piece_crcs.push_back(whole.crc);
  framing_.clear();
  if (frame != nullptr) frame->append_tail(framing_, whole.item_offset, whole.crc);
  add_bytes(framing_);
  written_.items.push_back(
      {.id = id, .offset = whole.item_offset, .bytes = written_.size - whole.item_offset});
}

void DataFileWriter::add_elements(PieceId id, const View& source,
                                  const std::atomic<bool>& cancelled) {
  const std::int64_t total = manifest_->piece_bytes(id);
  const std::int64_t block_bytes = manifest_->block_bytes;
  const bool is_run = manifest_->opaque_bytes(id) > 0 || source.bytes() < total;
  const Box box = is_run ? source.box : manifest_->box_of(id);
  const std::int64_t bytes = box.elements() * source.dtype->size;
  // Contiguous elements are copied and checksummed in one pass. Any others are packed first.
  const std::byte* packed =
      find_in_place({.box = &box, .dtype = source.dtype, .begin = 0, .end = bytes}, source);
  for (std::int64_t done = 0; done < bytes && !cancelled;) {
    // Elements are aligned in the file, so none straddles the end of the buffer.
    MutableBytes chunk = room(bytes - done);
    if (packed == nullptr)
      pack(source,
           {.box = &box, .dtype = source.dtype, .begin = done, .end = done + std::ssize(chunk)},
           chunk.data());
    while (!chunk.empty()) {
      const std::int64_t block_start = piece_.done_bytes - (piece_.done_bytes % block_bytes);
      const std::int64_t block_end = std::min(block_start + block_bytes, total);
      const MutableBytes part =
          chunk.first(std::min(std::ssize(chunk), block_end - piece_.done_bytes));
      piece_.block_crc = packed == nullptr ? crc32(part, piece_.block_crc)
                                           : copy_with_crc32(part, packed + done, piece_.block_crc);
      chunk = chunk.subspan(part.size());
      done += std::ssize(part);
      piece_.done_bytes += std::ssize(part);
      if (piece_.done_bytes < block_end) continue;
      append_as<std::uint32_t>(block_crcs_, piece_.block_crc);
      piece_.crc =
          crc32_combine(piece_.crc, std::exchange(piece_.block_crc, 0), block_end - block_start);
    }
  }
}

void DataFileWriter::add_bytes(std::string_view bytes) {
  written_.crc = crc32(bytes_of(bytes), written_.crc);
  while (!bytes.empty()) {
    const MutableBytes chunk = room(std::ssize(bytes));
    std::memcpy(chunk.data(), bytes.data(), chunk.size());
    bytes.remove_prefix(chunk.size());
  }
}

MutableBytes DataFileWriter::room(std::int64_t wanted) {
  if (buffered_ == buffer_.size()) flush();
  const MutableBytes chunk = buffer_.slice(buffered_, std::min(wanted, buffer_.size() - buffered_));
  buffered_ += std::ssize(chunk);
  written_.size += std::ssize(chunk);
  return chunk;
}

void DataFileWriter::flush() {
  const Bytes bytes = buffer_.slice(0, std::exchange(buffered_, 0));
  file_->append(bytes);
  on_progress_(std::ssize(bytes));
}

WrittenFile DataFileWriter::finish() {
  std::string index(kIndexMagic);
  append_as<std::uint32_t>(index, written_.items.size());
  (index += records_) += block_crcs_;
  const std::int64_t padding = file_->best_size() - written_.size - std::ssize(index);
  add_bytes(std::string(std::max<std::int64_t>(padding, 0), '\0'));
  written_.index_offset = written_.size;
  written_.index_crc = crc32(bytes_of(index));
  add_bytes(index);
  flush();
  file_->close();
  require_kept(*store_, data_file_name(manifest_->id, written_.number), written_.size);
  return std::move(written_);
}

FileIndex::FileIndex(const Manifest& manifest, int number, Bytes stored) : number_(number) {
  const DataFile& file = manifest.files[number];
  if (crc32(stored) != file.index_crc) {
    fail_damaged("its index fails its checksum, so it is damaged or is another file");
  }
  const auto require = [](bool holds) {
    if (!holds) fail_damaged("its index does not fit the manifest");
  };
  require(stored.size() >= kIndexHeaderBytes && text_of(stored).starts_with(kIndexMagic));
  const std::size_t count = load_as<std::uint32_t>(&stored[kIndexMagic.size()]);
  stored = stored.subspan(kIndexHeaderBytes);
  require(count <= stored.size() / kRecordBytes);

  std::size_t blocks = 0;
  for (; pieces_.size() < count; stored = stored.subspan(kRecordBytes)) {
    const PieceId id{.array = load_as<int>(stored.data()), .piece = load_as<int>(&stored[4])};
    const auto offset = load_as<std::int64_t>(&stored[8]);
    const auto bytes = load_as<std::int64_t>(&stored[16]);
    require(0 <= id.array && id.array < std::ssize(manifest.arrays));
    require(0 <= id.piece && id.piece < manifest.layout_of(id.array).pieces.size());
    require(bytes == manifest.piece_bytes(id) && 0 <= offset &&
            offset <= file.index_offset - bytes);
    require(pieces_.empty() || (pieces_.back().id < id && pieces_.back().offset < offset));
    pieces_.push_back({.id = id, .offset = offset, .first_block = blocks});
    blocks += ceil_div(bytes, manifest.block_bytes);
    require(blocks <= stored.size());
  }
  require(stored.size() == blocks * sizeof(std::uint32_t));
  for (; !stored.empty(); stored = stored.subspan(sizeof(std::uint32_t))) {
    block_crcs_.push_back(load_as<std::uint32_t>(stored.data()));
  }
}

Placement FileIndex::find(const Manifest& manifest, PieceId id) const {
  const auto found = std::ranges::lower_bound(pieces_, id, {}, &Piece::id);
  if (found == pieces_.end() || found->id != id) {
    fail_damaged("a data file lacks piece ", id.piece, " of array ", id.array,
                 ", which the manifest puts there");
  }
  const DType& dtype = *manifest.arrays[id.array].dtype;
  return {.form = manifest.is_pickled(id) ? Placement::Form::Pickled : Placement::Form::Elements,
          .extent = {.file = number_, .offset = found->offset, .bytes = manifest.piece_bytes(id)},
          .elements = {.dtype = &dtype,
                       .strides = View::packed(manifest.box_of(id), dtype, nullptr).strides},
          .block_crcs = &block_crcs_[found->first_block]};
}

}  // namespace shardkeep
