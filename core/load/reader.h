// The one way from files to memory, for every format: plan, fetch, verify and scatter.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "communication/session.h"
#include "load/chunk_checksums.h"
#include "store/store.h"
#include "transfer/fetch.h"
#include "transfer/read_plan.h"

namespace shardkeep {

/// Asks for the bytes of some extents as they are stored, such as a pickle or a file's index.
struct RawRead {
  /// The piece for whose sake they are read, which errors name.
  PieceId id;
  std::vector<Extent> extents;
  /// The checksums of the blocks, if there is just one extent and it has them.
  const std::uint32_t* block_crcs = nullptr;
};

/// Reads located pieces for one call, and verifies each block that has a checksum. If a block is
/// damaged and another host has a copy, that copy is read.
///
/// If `locations.needs_peers()`, every method that reads is collective. A rank with nothing to read
/// has to call it all the same, since it may have to serve its peers.
class PieceReader {
 public:
  /// Gets a RawRead's position in the list, and the bytes of its extents.
  using TakeRaw = std::function<void(std::size_t, std::vector<std::string>)>;

  /// `memory` is the budget for buffers, in bytes. The other arguments must outlive the reader.
  PieceReader(Session& session, Store& store, const Manifest& manifest,
              const FileLocations& locations, std::int64_t memory, ChunkChecksums& checksums);

  /// How many batches every rank has to read, given how many this one needs. That is the most that
  /// any rank needs if reads are collective, and this method then is too.
  std::size_t agree_on_batches(std::size_t needed);

  /// Performs the copies. `is_shared_read` is as in Fetch.
  void fill(const std::vector<CopyRequest>& copies, bool is_shared_read);

  /// Verifies the bytes of one read of elements, and scatters them unless they were read in place.
  /// Those that have no checksum are counted as unchecked. Any thread may call it.
  void deliver_elements(const Read& read, Bytes bytes);
  /// Copies the elements of a span, whose bytes are verified, to its targets. Any thread may call
  /// it.
  void scatter(const Read::Span& span, Bytes data) const;

  /// Reads in batches that fit the memory budget. `take` runs on the caller's thread, in order.
  void read_raw(const std::vector<RawRead>& reads, const TakeRaw& take);

  /// Reads spans that have no checksums and no targets. `take` gets the bytes of each, on several
  /// threads at once.
  void read_spans(std::vector<Read::Span> spans,
                  const std::function<void(const Read::Span&, Bytes)>& take);

  /// Notes that the caller has used so many bytes that nothing has verified. Any thread may call
  /// it.
  void count_unchecked(std::int64_t bytes) { checksums_->count_unchecked(bytes); }

  /// Collective. Calls ChunkChecksums::verify_partial_chunks().
  std::int64_t verify_partial_chunks(ChunkChecksums::Effort effort);

  /// Runs `work`, which concerns a piece, and names the file and the key in any error from it.
  // NOLINTNEXTLINE(modernize-use-nodiscard): some work has no result
  auto naming_errors(PieceId id, auto work) const {
    try {
      return work();
    } catch (const Error& error) {
      fail_in_piece(error, id);
    }
  }

 private:
  [[noreturn]] void fail_in_piece(const Error& error, PieceId id) const;
  [[nodiscard]] std::string path_of(int file) const;
  std::vector<std::vector<std::string>> read_raw_batch(std::span<const RawRead> reads);
  [[nodiscard]] std::vector<Read> plan(const std::vector<CopyRequest>& copies) const;
  void perform(Fetch request);
  void fetch_from_any_copy(Fetch request);
  void deliver(const Read& read, Bytes bytes);
  void verify(const Read::Span& span, Bytes data);

  Session* session_;
  Store* store_;
  const Manifest* manifest_;
  const FileLocations* locations_;
  std::int64_t memory_;
  ChunkChecksums* checksums_;
};

}  // namespace shardkeep
