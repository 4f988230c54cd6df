// Brings ranges of data files into memory: from this rank's storage, or through a peer that can
// open a file which this rank cannot.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "communication/session.h"
#include "transfer/file_locations.h"
#include "transfer/read_plan.h"

namespace shardkeep {

struct Fetch {
  /// None lies in a lost file.
  std::vector<Read> reads;
  /// Called once for each read, from several threads at once. The bytes are unverified, and lie
  /// at Read::in_place if that is set.
  std::function<void(const Read&, Bytes)> deliver;
  /// If set, a read that fails is passed to this, and the others go on.
  std::function<void(const Read&, const Error&)> tolerate = {};
  /// See FileLocations::source.
  int attempt = 0;
  /// See FileReader::expect_shared_reads.
  bool is_shared_read = false;
};

/// The requests that suit this store and a budget of `memory`.
ReadSizes read_sizes(const Store& store, std::int64_t memory);

/// The host memory that fetch() takes out of a budget of `memory`.
std::int64_t fetch_buffer_bytes(const Store& store, std::int64_t memory);

/// Collective if the availability needs peers.
void fetch(Session& session, Store& store, const Manifest& manifest, const FileLocations& locations,
           const Fetch& request, std::int64_t memory);

/// Throws unless a data file is as long as the manifest says.
void require_size(FileReader& file, const Manifest& manifest, int number);

/// Rethrows `error`, which concerns a data file, naming the file and the keys in it.
[[noreturn]] void fail_in_file(const Error& error, const Store& store, const Manifest& manifest,
                               int file);

}  // namespace shardkeep
