// What all sources of pieces share, and the two sources for data files: native and foreign.
#include "load/piece_source.h"

#include <algorithm>

#include "formats/dcp/item_reader.h"
#include "formats/format_table.h"
#include "formats/native/data_file.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/zip.h"
#include "formats/zstd.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// Shardkeep's own data files. Each ends in an index, which has the place of each piece in the file
/// and a checksum for each block. So every byte is verified as it is read.
class NativeSource final : public PieceSource {
 public:
  NativeSource(Store& store, const Manifest& manifest, const FileLocations& locations)
      : PieceSource(store, manifest, locations) {}

  [[nodiscard]] bool may_have_opaque_pieces() const override {
    return std::ranges::any_of(manifest().arrays,
                               [](const Array& array) { return !array.opaque_bytes.empty(); });
  }

  void read_items(PieceReader& reader, const std::vector<PieceId>& pieces,
                  const TakeItem& take) override {
    std::vector<RawRead> reads;
    reads.reserve(pieces.size());
    for (const PieceId id : pieces) {
      reads.push_back({.id = id, .extents = {at(id).extent}, .block_crcs = at(id).block_crcs});
    }
    reader.read_raw(reads, [&](std::size_t i, std::vector<std::string> parts) {
      take(i, std::move(parts.front()));
    });
  }

  std::int64_t finish_checks(PieceReader& /*reader*/, ChunkChecksums::Effort /*effort*/) override {
    return 0;
  }

 protected:
  void find(PieceReader& reader, const std::vector<PieceId>& pieces) override {
    std::vector<RawRead> reads;
    std::set<int> files;
    for (const PieceId id : pieces) {
      const int number = manifest().file_of(id);
      if (indexes_.contains(number) || !files.insert(number).second) continue;
      const DataFile& file = manifest().files[number];
      Extent index{
          .file = number, .offset = file.index_offset, .bytes = file.size - file.index_offset};
      // FileIndex checks the CRC in any case. If the reader does too, it can get a damaged index
      // from another host.
      if (locations().has_spares()) index.crc = file.index_crc;
      reads.push_back({.id = id, .extents = {index}});
    }
    reader.read_raw(reads, [&](std::size_t i, const std::vector<std::string>& parts) {
      const int number = reads[i].extents.front().file;
      try {
        indexes_.try_emplace(number, manifest(), number, bytes_of(parts.front()));
      } catch (const Error& error) {
        fail_in_file(error, store(), manifest(), number);
      }
    });
    for (const PieceId id : pieces) {
      add(id, indexes_.at(manifest().file_of(id)).find(manifest(), id));
    }
  }

 private:
  std::map<int, FileIndex> indexes_;  // by file; the placements borrow their checksums
};

/// Other programs' files, whose manifest has the place of each piece. For stock DCP that is the
/// place of a whole zip, and the zip's two ends tell where its elements lie. A checksum, if there
/// is one, covers a whole chunk.
class ForeignSource final : public PieceSource {
 public:
  ForeignSource(Store& store, const Manifest& manifest, const FileLocations& locations)
      : PieceSource(store, manifest, locations) {}

  [[nodiscard]] bool may_have_opaque_pieces() const override {
    return traits_of(manifest().format).may_hide_subclasses;
  }

  void read_items(PieceReader& reader, const std::vector<PieceId>& pieces,
                  const TakeItem& take) override {
    std::vector<RawRead> reads;
    reads.reserve(pieces.size());
    for (const PieceId id : pieces) {
      std::vector<Extent> extents;
      if (at(id).pickle.empty()) extents.push_back(at(id).extent);
      for (const auto& [key, extent] : at(id).storages) extents.push_back(extent);
      reads.push_back({.id = id, .extents = std::move(extents)});
    }
    reader.read_raw(reads, [&](std::size_t i, std::vector<std::string> parts) {
      const PieceId id = pieces[i];
      take(i, reader.naming_errors(id, [&] {
        return at(id).pickle.empty() ? verified_item(reader, id, std::move(parts.front()))
                                     : framed_excerpt(reader, at(id), std::move(parts));
      }));
    });
  }

  std::int64_t finish_checks(PieceReader& reader, ChunkChecksums::Effort effort) override {
    return reader.verify_partial_chunks(effort);
  }

 protected:
  void find(PieceReader& reader, const std::vector<PieceId>& pieces) override {
    const auto listed = [&](PieceId id) -> const Placement& {
      return manifest().arrays[id.array].placements[id.piece];
    };
    std::vector<RawRead> reads;
    for (const PieceId id : pieces) {
      if (listed(id).form == Placement::Form::Unopened) {
        reads.push_back({.id = id, .extents = item_windows(listed(id))});
      } else {
        add(id, listed(id));
      }
    }
    reader.read_raw(reads, [&](std::size_t i, const std::vector<std::string>& windows) {
      const PieceId id = reads[i].id;
      const DType& dtype = *manifest().arrays[id.array].dtype;
      reader.naming_errors(
          id, [&] { add(id, open_item(listed(id), windows, manifest().box_of(id), dtype)); });
    });
  }

 private:
  /// Decompresses an item of stock DCP, and checks the CRCs of its zip.
  std::string verified_item(PieceReader& reader, PieceId id, std::string item) const {
    if (at(id).is_compressed) item = decompress_zstd(item, manifest().piece_bytes(id));
    if (Zip::begins(item)) {
      verify_zip(item);
    } else {  // a planner may store other bytes than a zip, and those have no checksum
      reader.count_unchecked(std::ssize(item));
    }
    return item;
  }

  /// Makes a zip of its own for a part of a torch.save file, from its pickle and its storages.
  static std::string framed_excerpt(PieceReader& reader, const Placement& placement,
                                    std::vector<std::string> parts) {
    std::vector<std::pair<std::string, std::string>> storages;
    storages.reserve(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto& [key, extent] = placement.storages[i];
      if (!extent.crc) reader.count_unchecked(extent.bytes);
      storages.emplace_back(key, std::move(parts[i]));
    }
    return frame_value(placement.pickle, storages);
  }
};

}  // namespace

std::unique_ptr<PieceSource> make_piece_source(Store& store, const Manifest& manifest,
                                               const FileLocations& locations) {
  if (traits_of(manifest.format).has_file_indexes) {
    return std::make_unique<NativeSource>(store, manifest, locations);
  }
  return std::make_unique<ForeignSource>(store, manifest, locations);
}

void PieceSource::locate(PieceReader& reader, const std::set<PieceId>& pieces) {
  std::vector<PieceId> unknown;
  for (const PieceId id : pieces) {
    if (located_.contains(id)) continue;
    if (locations_->is_lost(manifest_->file_of(id))) fail_for_lost_files();
    unknown.push_back(id);
  }
  find(reader, unknown);
}

void PieceSource::add(PieceId id, Placement placement) {
  located_.emplace_hint(located_.end(), id,
                        Located{.box = manifest_->box_of(id), .placement = std::move(placement)});
}

/// Names all files that no rank has, and not just the one that this rank has missed first.
void PieceSource::fail_for_lost_files() const {
  std::set<int> lost;
  std::vector<std::string> names;
  for (int file = 0; file < std::ssize(manifest_->files); ++file) {
    if (!locations_->is_lost(file)) continue;
    lost.insert(file);
    names.push_back(manifest_->file_name(file));
    if (!traits_of(manifest_->format).records_holders) continue;
    names.back() += concat(" (written by rank ", manifest_->files[file].stream.rank, ")");
  }
  const std::vector<std::string> keys = manifest_->names_in_files(lost);
  fail({.code = ErrorCode::FileLost,
        .key = keys.empty() ? "" : unquoted_key(keys.front()),
        .path = store_->path_of(manifest_->file_name(*lost.begin()))},
       "no rank can find ", short_list(names), ", so data of ", short_list(keys),
       " is lost. If each host saved to a directory of its own, load on all those hosts, or copy "
       "their directories into one",
       store_->traits().why_invisible);
}

}  // namespace shardkeep
