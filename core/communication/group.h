// The seam for bytes between ranks: a key-value store for small messages, and a link for bulk data.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/workers.h"
#include "communication/call.h"

namespace shardkeep {

/// Point-to-point transfer of bulk bytes between the ranks of a group.
class Link {
 public:
  /// The first `bytes` of a buffer, to send to the rank `peer` or to receive from it. The buffer is
  /// shared, because a transfer that is given up may go on using it.
  struct Transfer {
    int peer;
    std::shared_ptr<Buffer> buffer;
    std::int64_t bytes;
  };

  virtual ~Link() = default;

  /// Sends and receives at the same time, and returns when both are done. The transfers between two
  /// ranks pair up in order. Throws if the connection breaks, or what `poll` throws.
  virtual void exchange(const std::optional<Transfer>& send, const std::optional<Transfer>& receive,
                        const Poll& poll) = 0;

  /// Erases the link's keys in the key-value store. All ranks must have made their last transfer.
  virtual void close(const Poll& /*poll*/) {}
};

/// The ranks of a call, and a key-value store that they share. Keys may be left over from an
/// earlier run of the job.
///
/// Only connect() is collective. No other method waits for another rank, but each calls `poll`
/// while the store is slow to answer. All throw if the store cannot be reached.
class Group {
 public:
  using Entries = std::vector<std::pair<std::string, std::string>>;
  using Keys = std::vector<std::string>;
  using Values = std::vector<std::optional<std::string>>;

  virtual ~Group() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Sets or overwrites the keys, which become visible in order. Each value is at most
  /// limits::kControlValueBytes long.
  virtual void set(const Entries& entries, const Poll& poll) = 0;
  /// The value that each key has now, or nothing for a key that is absent.
  virtual Values get(const Keys& keys, const Poll& poll) = 0;
  virtual void erase(const Keys& keys, const Poll& poll) = 0;

  /// Compare-and-set: sets the key unless it has a value, and returns the value that it then has.
  virtual std::string claim(const std::string& key, const std::string& value, const Poll& poll) = 0;

  /// Collective: opens a Link. All ranks pass the same `name`, which has never been used.
  virtual std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                        const Poll& poll) = 0;

  CallHistory& history() { return history_; }

 private:
  CallHistory history_;
};

}  // namespace shardkeep
