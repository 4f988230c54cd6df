// Brings ranges of data files into memory: from this rank's storage, or through a peer that can
// open a file which this rank cannot.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "communication/session.h"
#include "transfer/file_locations.h"
#include "transfer/range_reader.h"
#include "transfer/read_plan.h"

namespace shardkeep {

/// The reads for one call of fetch(), and what to do with their bytes.
struct Fetch {
  /// Some rank must be able to open the file of each.
  std::vector<Read> reads;
  /// Called once for each read, from several threads at once. The bytes are unverified, and lie at
  /// Read::in_place if that is set. Reads from peers come on one thread, each peer's in order.
  std::function<void(const Read&, Bytes)> deliver;
  /// If set, it gets each read that fails or whose delivery throws, and the other reads go on.
  std::function<void(const Read&, const Error&)> tolerate = {};
  /// Which of a file's copies to read, as in FileLocations::source.
  int attempt = 0;
  /// Whether other ranks of this machine read the same bytes: see FileReader::expect_shared_reads.
  bool is_shared_read = false;
};

/// The sizes of requests that suit this store and a budget of `memory` bytes.
ReadSizes read_sizes(const Store& store, std::int64_t memory);

/// The same for reads that a team shares, which need more buffers.
ReadSizes shared_read_sizes(const Store& store, std::int64_t memory);

/// As many threads as the storage can use and half of the budget can pay for, to read, and to
/// receive from a team.
int reader_threads(const Store& store, std::int64_t memory, bool is_shared);
int receiver_threads(const Store& store, std::int64_t memory);

/// The most host memory that fetch() or a ReadPipeline takes out of a budget of `memory` bytes.
std::int64_t fetch_buffer_bytes(const Store& store, std::int64_t memory);

/// Performs the reads. Worker threads take those in files that this rank can open, while the
/// caller's thread exchanges the rest with the peers. Collective if `locations.needs_peers()`.
void fetch(Session& session, Store& store, const Manifest& manifest, const FileLocations& locations,
           const Fetch& request, std::int64_t memory);

}  // namespace shardkeep
