// The last check before a commit, made on what the ranks report as durable and not on the plan:
// every element of every declared tensor is stored exactly once, where both indexes say.
//
// The pieces of a layout tile their tensor, so it remains to show that each was written once. To
// list them all would take tensors times ranks. Each file has a tally instead: a sum of random
// weights modulo a prime, one for each of its pieces. A wrong set of pieces has the right sum with
// a chance of about 2^-60. Only if the sum is wrong are the lists needed, to name the fault.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/native/data_file.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// A WrittenFile, of a size that does not depend on its items.
struct FileReceipt {
  int number = 0;
  std::int64_t size = 0;
  std::int64_t index_offset = 0;
  std::uint32_t index_crc = 0;
  std::uint32_t items_crc = 0;
  std::uint64_t piece_sum = 0;

  /// The weights follow from the manifest's id.
  static FileReceipt of(const Manifest& manifest, const WrittenFile& file);
  static auto fields(auto& self) {
    return std::tie(self.number, self.size, self.index_offset, self.index_crc, self.items_crc,
                    self.piece_sum);
  }
};

bool piece_sums_agree(const Manifest& manifest, const std::vector<FileReceipt>& receipts);

/// For tallies that do not: names a part that was not written, or written twice.
[[noreturn]] void fail_for_piece_sum(const Manifest& manifest, const std::vector<PieceId>& written);

/// The manifest's list of files, completed. `placed` is what DCP's index says of them; it is empty
/// if that is a stub.
std::vector<DataFile> complete_files(const Manifest& manifest, const PlacedItems& placed,
                                     const std::vector<FileReceipt>& receipts);

}  // namespace shardkeep
