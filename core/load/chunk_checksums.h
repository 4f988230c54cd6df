// Checks the chunks of other programs' checkpoints, each of which has one CRC for all its bytes.
//
// CRCs can be combined. So each block's is noted as it is read, by whichever thread or rank, and a
// chunk is checked once all its blocks are known.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "transfer/fetch.h"

namespace shardkeep {

/// It outlasts a read, so that a chunk which takes several is checked all the same.
class ChunkChecksums {
 public:
  /// Notes a block of the chunk that holds `id`. False if the chunk is now known to be damaged.
  /// Any thread may call it.
  [[nodiscard]] bool add(PieceId id, const Extent& chunk, std::int64_t block, std::uint32_t crc,
                         std::int64_t block_bytes);

  /// So many bytes were read that have no checksum at all.
  void count_unchecked(std::int64_t bytes) { unchecked_bytes_ += bytes; }

  void forget_blocks() { open_.clear(); }

  /// What settle() may read only to check it.
  enum class Effort : std::uint8_t { Reasonable, All };

  /// Collective, after the last read. Checks the chunks that ranks have read in parts, and reads
  /// what no rank has. Returns the bytes, of all ranks together, that remain unverified.
  std::int64_t settle(Session& session, Store& store, const Manifest& manifest,
                      const FileLocations& locations, std::int64_t memory, Effort effort);

  /// The CRCs that are known of one chunk.
  struct PartialCrc {
    PieceId id;
    Extent chunk;
    std::map<std::int64_t, std::uint32_t> blocks = {};
  };

 private:
  std::mutex mutex_;
  std::map<std::tuple<int, std::int64_t, std::int64_t>, PartialCrc> open_;
  std::atomic<std::int64_t> unchecked_bytes_ = 0;
};

}  // namespace shardkeep
