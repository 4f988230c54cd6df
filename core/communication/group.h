// The seam for bytes between ranks: a key-value store for small messages, and a link for bulk data.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/workers.h"
#include "communication/call.h"
#include "communication/link.h"

namespace shardkeep {

class Combiner;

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

  /// Null, unless the group is so large that its messages are to be combined, and its store can do
  /// that. It must be null on all ranks or on none.
  virtual Combiner* combiner() { return nullptr; }
  /// What this group puts before its keys. The Combiner leaves that to its caller.
  [[nodiscard]] virtual std::string key_prefix() const { return ""; }

  CallHistory& history() { return history_; }

 private:
  CallHistory history_;
};

/// A rank's host, within a large group.
struct Host {
  /// The rank that passes the host's messages on to the shared store.
  int speaker = 0;
  /// On the speaker, the host's other ranks.
  std::vector<int> members = {};
  /// The number of speakers in the group.
  int speakers = 0;
  /// The host's own key-value store, or null if this rank has none. Only set() and get() are used.
  std::shared_ptr<Group> store = {};
};

/// What a Group needs for communication/combined_route.h. The methods fail as the Group's do.
class Combiner {
 public:
  virtual ~Combiner() = default;

  /// Appends each value to that of its key, in order, and each in one step.
  virtual void append(const Group::Entries& entries, const Poll& poll) = 0;

  /// A text that is equal on two ranks only if one can reach a store that the other serves.
  virtual std::string host_name() = 0;
  /// Starts to serve a store for this host, unless it does already, and returns its address.
  virtual std::string serve(const Poll& poll) = 0;
  virtual std::unique_ptr<Group> reach(const std::string& address, const Poll& poll) = 0;

  /// Null until the hosts have been set up. Any thread may call these.
  [[nodiscard]] std::shared_ptr<const Host> host() const {
    const std::scoped_lock lock(mutex_);
    return host_;
  }
  void set_host(std::shared_ptr<const Host> host) {
    const std::scoped_lock lock(mutex_);
    host_.swap(host);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Host> host_;
};

}  // namespace shardkeep
