// Verifies the chunks of other programs' checkpoints. A chunk is an extent that has one CRC for all
// its bytes, such as an entry of a zip.
//
// CRCs can be combined. So the CRC of each block is noted as it is read, by whichever thread or
// rank, and a chunk is verified once all its blocks are known.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "transfer/fetch.h"

namespace shardkeep {

/// The block CRCs of the chunks that this rank has read in part. The object outlasts a single read,
/// so that a chunk which takes several reads is verified all the same.
class ChunkChecksums {
 public:
  /// How much verify_partial_chunks() may read just for the sake of a checksum.
  enum class Effort : std::uint8_t {
    Reasonable,  // the rest of a chunk, if that is small or no more than the part that was wanted
    All,
  };

  /// The block CRCs that are known of one chunk, by the number of the block.
  struct PartialCrc {
    /// A piece that lies in the chunk, for messages.
    PieceId id;
    Extent chunk;
    std::map<std::int64_t, std::uint32_t> blocks = {};
  };
  /// A chunk's file, offset and size.
  using ChunkKey = std::tuple<int, std::int64_t, std::int64_t>;

  /// Notes the CRC of a block of the chunk that holds `id`. Returns false if the chunk is now known
  /// to be damaged. `is_shared` says that the chunk may hold other pieces too, which are yet to be
  /// read. Any thread may call it.
  [[nodiscard]] bool add(PieceId id, const Extent& chunk, std::int64_t block, std::uint32_t crc,
                         std::int64_t block_bytes, bool is_shared);

  /// Notes that so many bytes were read which have no checksum at all. Any thread may call it.
  void count_unchecked(std::int64_t bytes) { unchecked_bytes_ += bytes; }

  /// Drops the CRCs of all unfinished chunks, before they are read again from another copy.
  void forget_blocks() { partial_.clear(); }

  /// Collective, after the last read. Joins the CRCs of all ranks, reads the blocks that no rank
  /// has, and throws if a chunk is damaged. Returns the bytes, of all ranks together, that were
  /// read and remain unverified.
  std::int64_t verify_partial_chunks(Session& session, Store& store, const Manifest& manifest,
                                     const FileLocations& locations, std::int64_t memory,
                                     Effort effort);

 private:
  std::mutex mutex_;  // for add()
  std::map<ChunkKey, PartialCrc> partial_;
  /// The block CRCs of the shared chunks that have been verified. A block that is read again is
  /// compared with these, and does not begin the whole chunk anew.
  std::map<ChunkKey, std::vector<std::uint32_t>> verified_;
  std::atomic<std::int64_t> unchecked_bytes_ = 0;
};

}  // namespace shardkeep
