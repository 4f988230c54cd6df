// Brings ranges of data files from the ranks that can open them to the ranks that cannot.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "communication/session.h"
#include "transfer/range_reader.h"

namespace shardkeep {

/// What one rank wants of its peers in an exchange.
struct PeerReads {
  /// For each rank that is to serve this one, the reads in the order in which they will arrive.
  std::map<int, std::vector<const Read*>> by_server = {};
  /// Reads travel together, up to this many bytes in one transfer.
  std::int64_t transfer_bytes = 0;
  /// Gets the bytes of each read, on one thread. They lie at Read::in_place if that is set.
  std::function<void(const Read&, Bytes)> deliver = {};
  /// Whether this rank sends zeros for a range that it cannot read, in place of throwing. The zeros
  /// fail the receiver's checksum, and the receiver can then ask another host.
  bool sends_zeros_on_failure = false;
};

/// Collective. Receives this rank's reads, and serves those of the other ranks with readers like
/// `files`.
void exchange_with_peers(Session& session, const RangeReader& files, const PeerReads& reads);

}  // namespace shardkeep
