#include "load/locator.h"

#include "formats/dcp/item_reader.h"
#include "transfer/fetch.h"

namespace shardkeep {

void PieceLocator::locate(PieceReader& reader, const std::set<PieceId>& pieces) {
  std::vector<PieceId> unknown;
  for (const PieceId id : pieces) {
    if (located_.contains(id)) continue;
    if (is_lost(manifest_->file_of(id))) fail_for_lost_files();
    unknown.push_back(id);
  }
  if (manifest_->format == Format::Native) {
    locate_own(reader, unknown);
  } else {
    locate_foreign(reader, unknown);
  }
}

void PieceLocator::add(PieceId id, Placement placement) {
  located_.emplace_hint(located_.end(), id, Located{manifest_->box_of(id), std::move(placement)});
}

void PieceLocator::locate_own(PieceReader& reader, const std::vector<PieceId>& pieces) {
  std::vector<PieceReader::Bundle> unread;
  std::set<int> files;
  for (const PieceId id : pieces) {
    const int number = manifest_->file_of(id);
    if (indexes_.contains(number) || !files.insert(number).second) continue;
    const DataFile& file = manifest_->files[number];
    unread.push_back({id, {{number, file.index_offset, file.size - file.index_offset}}});
    // Checked while it is read, a damaged one can still be had from another host.
    if (locations_->has_spares()) unread.back().extents.front().crc = file.index_crc;
  }
  reader.read_bundles(unread, [&](std::size_t i, const std::vector<std::string>& index) {
    const int number = unread[i].extents.front().file;
    try {
      indexes_.try_emplace(number, *manifest_, number, bytes_of(index.front()));
    } catch (const Error& error) {
      fail_in_file(error, *store_, *manifest_, number);
    }
  });
  for (const PieceId id : pieces) {
    add(id, indexes_.at(manifest_->file_of(id)).find(*manifest_, id));
  }
}

void PieceLocator::locate_foreign(PieceReader& reader, const std::vector<PieceId>& pieces) {
  const auto listed = [&](PieceId id) -> const Placement& {
    return manifest_->arrays[id.array].placements[id.piece];
  };
  std::vector<PieceReader::Bundle> unopened;
  for (const PieceId id : pieces) {
    if (listed(id).form == Placement::Form::Unopened) {
      unopened.push_back({id, item_windows(listed(id))});
    } else {
      add(id, listed(id));
    }
  }
  reader.read_bundles(unopened, [&](std::size_t i, const std::vector<std::string>& windows) {
    const PieceId id = unopened[i].id;
    const DType& dtype = *manifest_->arrays[id.array].dtype;
    reader.about(id,
                 [&] { add(id, open_item(listed(id), windows, manifest_->box_of(id), dtype)); });
  });
}

bool PieceLocator::is_lost(int file) const {
  return locations_->source(file, manifest_->files[file].stream.rank, 0) == kNone;
}

void PieceLocator::fail_for_lost_files() const {
  std::set<int> lost;
  std::vector<std::string> names;
  for (int file = 0; file < std::ssize(manifest_->files); ++file) {
    if (!is_lost(file)) continue;
    lost.insert(file);
    names.push_back(manifest_->file_name(file));
    if (manifest_->format != Format::Native) continue;
    names.back() += concat(" (written by rank ", manifest_->files[file].stream.rank, ")");
  }
  throw Error(concat("no rank can find ", short_list(names), ", so data of ",
                     short_list(manifest_->names_in_files(lost)),
                     " is lost. If each host saved to a directory of its own, load on all those "
                     "hosts, or copy their directories into one",
                     store_->traits().why_invisible),
              ErrorCode::FileNotFound);
}

}  // namespace shardkeep
