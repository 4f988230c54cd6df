// Combines block CRCs: within a rank as it reads, and on rank 0 for the chunks that ranks share.
#include "load/chunk_checksums.h"

#include <algorithm>

#include "base/crc32.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

using PartialCrc = ChunkChecksums::PartialCrc;

/// A PartialCrc as it travels between ranks.
struct BlockReport {
  PieceId id;
  Extent chunk;
  std::vector<std::pair<std::int64_t, std::uint32_t>> blocks = {};

  static auto fields(auto& self) { return std::tie(self.id, self.chunk, self.blocks); }
};

/// Blocks [first, end) of a chunk that no rank has read, and the rank that is to read them.
struct UnreadBlocks {
  int rank = 0;
  Extent chunk;
  std::int64_t first = 0;
  std::int64_t end = 0;

  static auto fields(auto& self) { return std::tie(self.rank, self.chunk, self.first, self.end); }
};

ChunkChecksums::ChunkKey chunk_key(const Extent& chunk) {
  return {chunk.file, chunk.offset, chunk.bytes};
}

[[noreturn]] void fail_for_malformed_report() {
  fail(ErrorCode::Other, "a message between ranks is malformed");
}

std::int64_t bytes_in_block(const Extent& chunk, std::int64_t block, std::int64_t block_bytes) {
  return std::min(block_bytes, chunk.bytes - (block * block_bytes));
}

bool is_complete(const PartialCrc& crcs, std::int64_t block_bytes) {
  return std::ssize(crcs.blocks) == ceil_div(crcs.chunk.bytes, block_bytes);
}

/// Whether the block CRCs of a complete chunk combine to the CRC that was stored.
bool adds_up(const PartialCrc& crcs, std::int64_t block_bytes) {
  std::uint32_t whole = 0;
  for (const auto& [block, crc] : crcs.blocks) {
    whole = crc32_combine(whole, crc, bytes_in_block(crcs.chunk, block, block_bytes));
  }
  return whole == crcs.chunk.crc;
}

/// Joins the block CRCs of all ranks, on rank 0. Its methods throw if a chunk is damaged.
class ChunkJoiner {
 public:
  ChunkJoiner(const Store& store, const Manifest& manifest)
      : store_(&store), manifest_(&manifest) {}

  /// Adds a report that each of `readers` has sent. Two different CRCs for one block are damage.
  void add(const BlockReport& report, const Ranks& readers) {
    Chunk& known =
        chunks_
            .try_emplace(chunk_key(report.chunk),
                         PartialCrc{.id = report.id, .chunk = report.chunk}, readers.at(0))
            .first->second;
    for (const auto& [block, crc] : report.blocks) {
      if (block < 0 || block > (report.chunk.bytes - 1) / block_bytes()) {
        fail_for_malformed_report();
      }
      if (known.crcs.blocks.emplace(block, crc).first->second != crc) fail_for(known.crcs);
      known.bytes_read += std::ssize(readers) * bytes_in_block(report.chunk, block, block_bytes());
    }
  }

  /// Verifies the chunks that are complete, and forgets them.
  void verify_complete_chunks() {
    std::erase_if(chunks_, [&](const auto& entry) {
      const PartialCrc& crcs = entry.second.crcs;
      if (!is_complete(crcs, block_bytes())) return false;
      if (!adds_up(crcs, block_bytes())) fail_for(crcs);
      return true;
    });
  }

  /// The blocks that are still to be read. For each chunk that is not worth the effort, it adds the
  /// bytes that were read of it to `unverified`.
  std::vector<UnreadBlocks> order_unread_blocks(ChunkChecksums::Effort effort,
                                                std::int64_t& unverified) const {
    std::vector<UnreadBlocks> orders;
    for (const auto& [key, known] : chunks_) {
      const Extent& chunk = known.crcs.chunk;
      const std::int64_t seen = std::ssize(known.crcs.blocks) * block_bytes();
      if (effort == ChunkChecksums::Effort::Reasonable &&
          chunk.bytes - seen > std::max(seen, limits::kChecksumOnlyBytes)) {
        unverified += known.bytes_read;
        continue;
      }
      std::int64_t next = 0;
      const auto order_up_to = [&](std::int64_t block) {
        if (next < block) {
          orders.push_back(
              {.rank = known.first_reader, .chunk = chunk, .first = next, .end = block});
        }
        next = block + 1;
      };
      for (const auto& entry : known.crcs.blocks) order_up_to(entry.first);
      order_up_to(ceil_div(chunk.bytes, block_bytes()));
    }
    return orders;
  }

 private:
  struct Chunk {
    PartialCrc crcs;
    int first_reader = 0;
    std::int64_t bytes_read = 0;
  };

  [[nodiscard]] std::int64_t block_bytes() const { return manifest_->block_bytes; }

  [[noreturn]] void fail_for(const PartialCrc& crcs) const {
    fail_checksum(*store_, *manifest_, crcs.id.array, crcs.chunk.file, "zip entry",
                  crcs.chunk.offset);
  }

  const Store* store_;
  const Manifest* manifest_;
  std::map<ChunkChecksums::ChunkKey, Chunk> chunks_;
};

/// Reads this rank's share of the orders, and returns the CRCs of those blocks. Collective if
/// `locations.needs_peers()`.
std::vector<BlockReport> checksum_unread_blocks(Session& session, Store& store,
                                                const Manifest& manifest,
                                                const FileLocations& locations,
                                                const std::vector<UnreadBlocks>& orders,
                                                std::int64_t memory) {
  const Clock::Duration start = session.clock().now();
  const std::int64_t block_bytes = manifest.block_bytes;
  const std::int64_t step = ceil_div(read_sizes(store, memory).request, block_bytes);
  std::vector<BlockReport> reports;  // one for each read
  Fetch request;
  std::int64_t total = 0;
  for (const auto& [rank, chunk, first, end] : orders) {
    for (std::int64_t block = first; rank == session.rank() && block < end; block += step) {
      const std::int64_t begin = block * block_bytes;
      const std::int64_t stop = std::min(std::min(block + step, end) * block_bytes, chunk.bytes);
      request.reads.push_back(
          {.range = {.file = chunk.file, .offset = chunk.offset + begin, .bytes = stop - begin}});
      reports.push_back({.id = {}, .chunk = chunk});
      total += stop - begin;
    }
  }
  request.deliver = [&](const Read& read, Bytes bytes) {
    BlockReport& report = reports[&read - request.reads.data()];
    const std::int64_t first = (read.range.offset - report.chunk.offset) / block_bytes;
    for (std::int64_t at = 0; at < std::ssize(bytes); at += block_bytes) {
      const Bytes block = bytes.subspan(at, std::min(block_bytes, std::ssize(bytes) - at));
      report.blocks.emplace_back(first + (at / block_bytes), crc32(block));
    }
  };
  fetch(session, store, manifest, locations, request, memory);
  session.count(total, start);
  return reports;
}

}  // namespace

bool ChunkChecksums::add(PieceId id, const Extent& chunk, std::int64_t block, std::uint32_t crc,
                         std::int64_t block_bytes, bool is_shared) {
  std::unique_lock lock(mutex_);
  if (const auto known = verified_.find(chunk_key(chunk)); known != verified_.end())
    return known->second.at(block) == crc;
  const auto entry = partial_.try_emplace(chunk_key(chunk), id, chunk).first;
  if (entry->second.blocks.emplace(block, crc).first->second != crc) return false;
  if (!is_complete(entry->second, block_bytes)) return true;
  const auto complete = partial_.extract(entry);
  if (!is_shared) lock.unlock();
  if (!adds_up(complete.mapped(), block_bytes)) return false;
  if (!is_shared) return true;
  std::vector<std::uint32_t>& crcs = verified_[complete.key()];
  for (const auto& one : complete.mapped().blocks) crcs.push_back(one.second);
  return true;
}

std::int64_t ChunkChecksums::verify_partial_chunks(Session& session, Store& store,
                                                   const Manifest& manifest,
                                                   const FileLocations& locations,
                                                   std::int64_t memory, Effort effort) {
  // Replicas read the same blocks, so their reports are deduplicated. The last part is a count.
  DedupGather::Parts parts;
  for (const auto& [key, crcs] : std::exchange(partial_, {})) {
    parts.push_back(wire::encode(BlockReport{
        .id = crcs.id, .chunk = crcs.chunk, .blocks = {crcs.blocks.begin(), crcs.blocks.end()}}));
  }
  parts.push_back(wire::encode(unchecked_bytes_.exchange(0)));

  ChunkJoiner joiner(store, manifest);
  const auto [orders, unverified] = session.gather_deduplicated(parts, [&](DedupGather all) {
    std::int64_t bytes = 0;
    std::map<int, Ranks> readers;  // by part
    for (int rank = 0; rank < std::ssize(all.by_rank); ++rank) {
      std::vector<int>& sent = all.by_rank[rank];
      if (sent.empty()) fail_for_malformed_report();
      bytes += wire::decode<std::int64_t>(all.parts.at(sent.back()));
      sent.pop_back();
      for (const int part : sent) readers[part].push_back(rank);
    }
    for (const auto& [part, ranks] : readers) {
      joiner.add(wire::decode<BlockReport>(all.parts.at(part)), ranks);
    }
    joiner.verify_complete_chunks();
    std::vector<UnreadBlocks> unread = joiner.order_unread_blocks(effort, bytes);
    return std::pair(std::move(unread), bytes);
  });
  if (orders.empty()) return unverified;

  session.gather(checksum_unread_blocks(session, store, manifest, locations, orders, memory),
                 [&](const std::vector<std::vector<BlockReport>>& all) {
                   for (int rank = 0; rank < std::ssize(all); ++rank) {
                     for (const BlockReport& report : all[rank]) joiner.add(report, {rank});
                   }
                   joiner.verify_complete_chunks();
                   return true;
                 });
  return unverified;
}

}  // namespace shardkeep
