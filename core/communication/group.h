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
#include "communication/link.h"

namespace shardkeep {

/// The ranks of a call, and a key-value store that they share. Keys may be left over from an
/// earlier run of the job.
///
/// No method waits for another rank, but each calls `poll` while the store is slow to answer. All
/// throw if the store cannot be reached.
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

  /// Opens this rank's end of a Link. All ranks pass the same `name`, which has never been used.
  virtual std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                        const Poll& poll) = 0;
  /// False if a Link's bytes pass through the key-value store, so that it is only a last resort.
  [[nodiscard]] virtual bool has_direct_links() const { return true; }

  CallHistory& history() { return history_; }

 private:
  CallHistory history_;
};

}  // namespace shardkeep
