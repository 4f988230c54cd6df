// The one way from files to memory, for every format: plan, fetch, verify and scatter.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "load/chunk_checksums.h"
#include "store/store.h"
#include "transfer/fetch.h"
#include "transfer/read_plan.h"

namespace shardkeep {

/// It serves one call. If the availability needs peers, its methods are collective.
class PieceReader {
 public:
  /// Extents that are wanted as they are.
  struct Bundle {
    PieceId id;
    std::vector<Extent> extents;
    const std::uint32_t* block_crcs = nullptr;  // of the only extent
  };
  /// Gets a bundle's position in the list, and the bytes of its extents.
  using Take = std::function<void(std::size_t, std::vector<std::string>)>;

  PieceReader(Session& session, Store& store, const Manifest& manifest,
              const FileLocations& locations, std::int64_t memory, ChunkChecksums& checksums);

  /// A collective barrier, at which the ranks learn if another on their machine reads some of the
  /// same pieces. Those then share one read from the disk, through the page cache.
  void detect_shared_reads(const std::set<PieceId>& pieces);

  /// How often to call fill(), given this rank's need. One that is done must go on serving peers.
  std::size_t agree_on_turns(std::size_t needed);

  /// Elements that have no checksum are counted as unchecked.
  void fill(const std::vector<Want>& wants);

  /// Reads as many at a time as the memory allows. `take` runs on the caller's thread, in order.
  void read_bundles(const std::vector<Bundle>& bundles, const Take& take);

  /// Runs `work`, which concerns a piece, and names the file and the key in any error from it.
  // NOLINTNEXTLINE(modernize-use-nodiscard): some work has no result
  auto about(PieceId id, auto work) const {
    try {
      return work();
    } catch (const Error& error) {
      throw Error(concat("cannot read ", manifest_->array_names()[id.array], " from ",
                         path_of(manifest_->file_of(id)), ": ", error.what()),
                  error.code());
    }
  }

 private:
  [[nodiscard]] std::string path_of(int file) const;
  void read_batch(std::span<const Bundle> bundles, std::vector<std::vector<std::string>>& out);
  [[nodiscard]] std::vector<Read> plan(const std::vector<Want>& wants) const;
  void perform(std::vector<Read> reads);
  void fetch_from_any_copy(Fetch& request);
  void deliver(const Read& read, Bytes bytes);
  void verify(const Read::Span& span, Bytes data);

  Session* session_;
  Store* store_;
  const Manifest* manifest_;
  const FileLocations* locations_;
  std::int64_t memory_;
  std::mutex mutex_;
  ChunkChecksums* checksums_;
  bool is_shared_read_ = false;
};

}  // namespace shardkeep
