// The seam for bytes between ranks.
#pragma once

#include <atomic>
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

/// Bulk transfer between the ranks of a group.
class Link {
 public:
  /// Shared, because a transfer that is given up on may go on using the buffer.
  struct Transfer {
    int peer;
    std::shared_ptr<Buffer> buffer;
    std::int64_t bytes;
  };

  virtual ~Link() = default;

  /// Sends and receives at the same time. The transfers between two ranks pair up in order.
  virtual void exchange(const std::optional<Transfer>& send, const std::optional<Transfer>& receive,
                        const Poll& poll) = 0;

  /// Called once all ranks have made their last transfer. It erases the link's keys in the store.
  virtual void close(const Poll& /*poll*/) {}
};

/// What a rank remembers between calls, so that each pairs with the same call on its peers.
struct CallHistory {
  std::atomic<bool> in_call{false};
  std::int64_t next_number = 0;
  std::vector<Call> abandoned;
};

/// The ranks of a call, and a key-value store that they share. Keys may be left over from an
/// earlier run of the job. No method waits for another rank to act, except connect(); one that is
/// slow all the same calls `poll` meanwhile.
class Group {
 public:
  using Entries = std::vector<std::pair<std::string, std::string>>;
  using Keys = std::vector<std::string>;
  using Values = std::vector<std::optional<std::string>>;

  virtual ~Group() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Entries become visible in order. Each value is at most limits::kControlValueBytes.
  virtual void set(const Entries& entries, const Poll& poll) = 0;
  virtual Values get(const Keys& keys, const Poll& poll) = 0;
  virtual void erase(const Keys& keys, const Poll& poll) = 0;

  /// Sets the key unless it has a value, in one step, and returns the value that it then has.
  virtual std::string claim(const std::string& key, const std::string& value, const Poll& poll) = 0;

  /// Called by all ranks with the same never-used `name`.
  virtual std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                        const Poll& poll) = 0;

  CallHistory& history() { return history_; }

 private:
  CallHistory history_;
};

}  // namespace shardkeep
