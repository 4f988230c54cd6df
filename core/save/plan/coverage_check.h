// The last check before a commit, made on what the ranks report as durable and not on the plan:
// every element of every declared tensor is stored exactly once, where both indexes say.
//
// The pieces of a layout tile their tensor, so it remains to show that each was written once. To
// list them all would take tensors times ranks. Each file has a multiset hash instead: a sum of
// random weights modulo a prime, one for each of its pieces. A wrong set of pieces has the right
// sum with a chance of about 2^-60. Only if the sum is wrong are the lists needed, to name the
// fault.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/native/data_file.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// What rank 0 is told of a WrittenFile. Two hashes replace the list of its items.
struct FileReceipt {
  int number = 0;
  std::int64_t size = 0;
  std::int64_t index_offset = 0;
  std::uint32_t index_crc = 0;
  /// The CRC-32 of the list of items, with their offsets.
  std::uint32_t items_crc = 0;
  /// The sum of the weights of the file's pieces.
  std::uint64_t piece_sum = 0;
  /// As in DataFile.
  std::uint32_t crc = 0;
  std::optional<Fingerprint> content = {};

  /// The weights are drawn from the manifest's save id, so all ranks have the same.
  static FileReceipt of(const Manifest& manifest, const WrittenFile& file);
  static auto fields(auto& self) {
    return std::tie(self.number, self.size, self.index_offset, self.index_crc, self.items_crc,
                    self.piece_sum, self.crc, self.content);
  }
};

/// Returns whether the receipts of all files add up to the weight of all pieces of the manifest.
bool piece_sums_agree(const Manifest& manifest, const std::vector<FileReceipt>& receipts);

/// Throws, for sums that do not agree, naming a piece that `written` lacks or lists twice.
[[noreturn]] void fail_for_piece_sum(const Manifest& manifest, const std::vector<PieceId>& written);

/// Returns the manifest's list of files, with the sizes and checksums from the receipts. `placed`
/// is where .metadata says that the items lie, and is empty if .metadata is a stub. Throws if a
/// file has no receipt, or has its items elsewhere.
std::vector<DataFile> complete_files(const Manifest& manifest, const PlacedItems& placed,
                                     const std::vector<FileReceipt>& receipts);

}  // namespace shardkeep
