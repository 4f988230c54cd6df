#include "load/chunk_checksums.h"

#include <algorithm>

#include "base/crc32.h"

namespace shardkeep {
namespace {

using ChunkTally = ChunkChecksums::PartialCrc;

/// A tally as it travels between ranks.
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

auto key_of(const Extent& chunk) { return std::tuple(chunk.file, chunk.offset, chunk.bytes); }

std::int64_t bytes_in_block(const Extent& chunk, std::int64_t block, std::int64_t block_bytes) {
  return std::min(block_bytes, chunk.bytes - (block * block_bytes));
}

bool is_complete(const ChunkTally& piece_sum, std::int64_t block_bytes) {
  return std::ssize(piece_sum.blocks) == ceil_div(piece_sum.chunk.bytes, block_bytes);
}

bool adds_up(const ChunkTally& piece_sum, std::int64_t block_bytes) {
  std::uint32_t whole = 0;
  for (const auto& [block, crc] : piece_sum.blocks) {
    whole = crc32_combine(whole, crc, bytes_in_block(piece_sum.chunk, block, block_bytes));
  }
  return whole == piece_sum.chunk.crc;
}

/// Rank 0's part: it joins the tallies of all ranks.
class TallyJoiner {
 public:
  TallyJoiner(const Store& store, const Manifest& manifest)
      : store_(&store), manifest_(&manifest) {}

  /// `readers` are the ranks that have all sent this report.
  void add(const BlockReport& report, const Ranks& readers) {
    Chunk& known =
        chunks_
            .try_emplace(key_of(report.chunk), ChunkTally{report.id, report.chunk}, readers.at(0))
            .first->second;
    for (const auto& [block, crc] : report.blocks) {
      if (block < 0 || block > (report.chunk.bytes - 1) / block_bytes()) {
        fail("a message between ranks is malformed");
      }
      if (known.piece_sum.blocks.emplace(block, crc).first->second != crc)
        fail_for(known.piece_sum);
      known.bytes_read += std::ssize(readers) * bytes_in_block(report.chunk, block, block_bytes());
    }
  }

  /// Checks the chunks that are complete, and forgets them.
  void check_match() {
    std::erase_if(chunks_, [&](const auto& entry) {
      const ChunkTally& piece_sum = entry.second.piece_sum;
      if (!is_complete(piece_sum, block_bytes())) return false;
      if (!adds_up(piece_sum, block_bytes())) fail_for(piece_sum);
      return true;
    });
  }

  /// Says what is still to be read. Adds to `unverified` what has been read of the other chunks.
  std::vector<UnreadBlocks> order_the_rest(ChunkChecksums::Effort effort,
                                           std::int64_t& unverified) const {
    std::vector<UnreadBlocks> orders;
    for (const auto& [key, known] : chunks_) {
      const Extent& chunk = known.piece_sum.chunk;
      const std::int64_t seen = std::ssize(known.piece_sum.blocks) * block_bytes();
      if (effort == ChunkChecksums::Effort::Reasonable &&
          chunk.bytes - seen > std::max(seen, limits::kChecksumOnlyBytes)) {
        unverified += known.bytes_read;
        continue;
      }
      std::int64_t next = 0;
      const auto order_up_to = [&](std::int64_t block) {
        if (next < block) orders.push_back({known.first_reader, chunk, next, block});
        next = block + 1;
      };
      for (const auto& entry : known.piece_sum.blocks) order_up_to(entry.first);
      order_up_to(ceil_div(chunk.bytes, block_bytes()));
    }
    return orders;
  }

 private:
  struct Chunk {
    ChunkTally piece_sum;
    int first_reader = 0;
    std::int64_t bytes_read = 0;
  };

  [[nodiscard]] std::int64_t block_bytes() const { return manifest_->block_bytes; }

  [[noreturn]] void fail_for(const ChunkTally& piece_sum) const {
    fail_damaged(store_->path_of(manifest_->file_name(piece_sum.chunk.file)),
                 " is damaged: the zip entry at byte ", piece_sum.chunk.offset, ", a part of ",
                 manifest_->array_names().at(piece_sum.id.array),
                 ", fails its checksum; restore the file, or load an earlier checkpoint");
  }

  const Store* store_;
  const Manifest* manifest_;
  std::map<std::tuple<int, std::int64_t, std::int64_t>, Chunk> chunks_;
};

/// Reads this rank's share of the orders. Collective if the availability needs peers.
std::vector<BlockReport> read_unread(Session& session, Store& store, const Manifest& manifest,
                                     const FileLocations& locations,
                                     const std::vector<UnreadBlocks>& orders, std::int64_t memory) {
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
      request.reads.push_back({{chunk.file, chunk.offset + begin, stop - begin}, {}});
      reports.push_back({{}, chunk});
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
                         std::int64_t block_bytes) {
  std::unique_lock lock(mutex_);
  const auto entry = open_.try_emplace(key_of(chunk), id, chunk).first;
  if (entry->second.blocks.emplace(block, crc).first->second != crc) return false;
  if (!is_complete(entry->second, block_bytes)) return true;
  const auto complete = open_.extract(entry);
  lock.unlock();
  return adds_up(complete.mapped(), block_bytes);
}

std::int64_t ChunkChecksums::settle(Session& session, Store& store, const Manifest& manifest,
                                    const FileLocations& locations, std::int64_t memory,
                                    Effort effort) {
  DedupGather::Parts parts;
  for (const auto& [key, piece_sum] : std::exchange(open_, {})) {
    parts.push_back(wire::encode(BlockReport{
        piece_sum.id, piece_sum.chunk, {piece_sum.blocks.begin(), piece_sum.blocks.end()}}));
  }
  parts.push_back(wire::encode(unchecked_bytes_.exchange(0)));

  TallyJoiner joiner(store, manifest);
  const auto [orders, unverified] = session.gather_deduplicated(parts, [&](DedupGather pool) {
    std::int64_t bytes = 0;
    std::map<int, Ranks> readers;  // by part
    for (int rank = 0; rank < std::ssize(pool.by_rank); ++rank) {
      std::vector<int>& own = pool.by_rank[rank];
      if (own.empty()) fail("a message between ranks is malformed");
      bytes += wire::decode<std::int64_t>(pool.parts.at(own.back()));
      own.pop_back();
      for (const int part : own) readers[part].push_back(rank);
    }
    for (const auto& [part, ranks] : readers) {
      joiner.add(wire::decode<BlockReport>(pool.parts.at(part)), ranks);
    }
    joiner.check_match();
    std::vector<UnreadBlocks> unread = joiner.order_the_rest(effort, bytes);
    return std::pair(std::move(unread), bytes);
  });
  if (orders.empty()) return unverified;

  session.gather(read_unread(session, store, manifest, locations, orders, memory),
                 [&](const std::vector<std::vector<BlockReport>>& all) {
                   for (int rank = 0; rank < std::ssize(all); ++rank) {
                     for (const BlockReport& report : all[rank]) joiner.add(report, {rank});
                   }
                   joiner.check_match();
                   return true;
                 });
  return unverified;
}

}  // namespace shardkeep
