// The seam for bulk bytes between ranks, and the checksum that guards them on the way.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "base/bytes.h"
#include "base/poll.h"

namespace shardkeep {

/// Point-to-point transfer between the ranks of a group. Two ranks connect only when they first
/// have something to exchange.
class Link {
 public:
  /// Identifies a transfer at one of its two ends: the other rank, and how many transfers in the
  /// same direction came before. A send and a receive pair up by that number, in whatever order
  /// threads make them.
  struct Ticket {
    int peer = 0;
    int number = 0;
  };

  /// A part of a buffer, to send or to receive into. The buffer is shared, because a transfer that
  /// is given up may go on using it.
  struct Transfer {
    Ticket ticket;
    std::shared_ptr<Buffer> buffer;
    std::int64_t offset = 0;
    std::int64_t bytes = 0;

    [[nodiscard]] MutableBytes data() const { return buffer->slice(offset, bytes); }
  };

  virtual ~Link() = default;

  /// The tickets of the next transfers. Only the session's own thread may draw them, and two ranks
  /// must draw those between them in the same order.
  Ticket next_to(int peer) { return {.peer = peer, .number = sent_[peer]++}; }
  Ticket next_from(int peer) { return {.peer = peer, .number = received_[peer]++}; }

  /// Makes all these transfers at the same time, and returns when all are done. A send may wait
  /// for its receive. Throws if a connection breaks, or what `poll` throws. Several threads may
  /// call it at once.
  virtual void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                        const Poll& poll) = 0;

  /// Erases the link's keys in the key-value store. All ranks must have made their last transfer.
  virtual void close(const Poll& /*poll*/) {}

 private:
  std::map<int, int> sent_;
  std::map<int, int> received_;
};

/// A sealed message ends in the CRC-32 of its other bytes.
inline constexpr std::int64_t kSealBytes = sizeof(std::uint32_t);

/// Fills in the last kSealBytes of a message.
void seal(MutableBytes message);

/// Returns a received message without its seal. Throws ErrorCode::StorageFailed if it was changed
/// on the way. The code is not Damaged, which would send a restore back to an earlier step.
Bytes unseal(const Link::Transfer& received);

}  // namespace shardkeep
