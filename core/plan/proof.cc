#include "plan/proof.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "geometry/tiling.h"

namespace shardkeep {
namespace {

void require_written_pieces_to_tile(const Manifest& manifest,
                                    const std::vector<WrittenFile>& written) {
  std::vector<std::vector<int>> pieces(manifest.arrays.size());
  for (const WrittenFile& file : written) {
    for (const Item& item : file.items) pieces.at(item.id.array).push_back(item.id.piece);
  }
  std::set<std::pair<int, std::vector<int>>> proved;
  for (int array = 0; array < std::ssize(pieces); ++array) {
    std::ranges::sort(pieces[array]);
    if (!proved.emplace(manifest.arrays[array].layout, pieces[array]).second) continue;
    const Layout& layout = manifest.layout_of(array);
    std::vector<Box> boxes;
    for (const int piece : pieces[array]) boxes.push_back(layout.pieces.at(piece));
    if (const auto fault = find_tiling_fault(Box::whole(layout.shape), boxes)) {
      fail(box_text(fault->where), " of ", manifest.array_names()[array], " was ",
           fault->kind == TilingFault::Kind::Gap ? "not written" : "written twice",
           ", so nothing was committed; this is a bug in shardkeep");
    }
  }
}

}  // namespace

std::vector<DataFile> prove_whole(const Manifest& manifest,
                                  const std::vector<std::vector<Item>>& placed,
                                  const std::vector<WrittenFile>& written) {
  require_written_pieces_to_tile(manifest, written);
  std::vector<DataFile> files = manifest.files;
  for (const WrittenFile& file : written) {
    if (file.items != placed.at(file.number)) {
      fail("data file ", file.number,
           " is not laid out as planned; run one shardkeep version on "
           "all ranks");
    }
    files[file.number] = {files[file.number].stream, file.size, file.index_offset, file.index_crc};
  }
  return files;
}

}  // namespace shardkeep
