// How the ranks of one host pass messages to and from its speaker, through a store of their own.
//
// That store has a few keys, which are overwritten. Each value is stamped with the session and the
// round that it is for. The relay is only a short cut, so a failure of its store counts as silence.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

class Session;

/// One rank's use of its Host, during one session.
class HostRelay {
 public:
  /// The keys of the host's store.
  enum class Slot : std::uint8_t {
    Current,  // the last session id that the speaker has seen
    Sent,     // the ranks whose messages the speaker has posted
    Reply,    // rank 0's reply, or nothing if it is too long to relay
    Failed,   // set by any rank that knows of the session's failure
  };

  /// `host` may be null, and nothing is relayed then. `prefix` is the Group's.
  HostRelay(std::shared_ptr<const Host> host, std::string prefix, int rank)
      : host_(std::move(host)), prefix_(std::move(prefix)), rank_(rank) {}

  /// Whether this rank speaks for others, and whether another speaks for it.
  [[nodiscard]] bool is_speaker() const { return is_usable() && host_->speaker == rank_; }
  [[nodiscard]] bool has_speaker() const { return is_usable() && host_->speaker != rank_; }
  /// The ranks for which this one speaks, without itself.
  [[nodiscard]] std::vector<int> members() const {
    return is_speaker() ? host_->members : std::vector<int>{};
  }
  /// How many ranks of the group poll the shared store, or nothing if that is not known.
  [[nodiscard]] std::optional<int> speakers() const {
    return host_ ? std::optional(host_->speakers) : std::nullopt;
  }

  void put(Slot slot, const std::string& stamp, const std::string& value, const Poll& poll) {
    put(key_of(slot), stamp, value, poll);
  }
  /// The value, if it has this stamp.
  std::optional<std::string> get(Slot slot, const std::string& stamp, const Poll& poll) {
    return get(key_of(slot), stamp, poll);
  }

  void put_message(const std::string& stamp, const std::string& message, const Poll& poll) {
    put(key_of_rank(rank_), stamp, message, poll);
  }
  std::optional<std::string> get_message(int rank, const std::string& stamp, const Poll& poll) {
    return get(key_of_rank(rank), stamp, poll);
  }

 private:
  [[nodiscard]] bool is_usable() const { return host_ && host_->store && !is_broken_; }
  [[nodiscard]] std::string key_of(Slot slot) const;
  [[nodiscard]] std::string key_of_rank(int rank) const;
  void put(const std::string& key, const std::string& stamp, const std::string& value,
           const Poll& poll);
  std::optional<std::string> get(const std::string& key, const std::string& stamp,
                                 const Poll& poll);
  /// Makes a request of the host's store. If that fails or takes too long, the relay is broken for
  /// the rest of the session. Only what `poll` throws comes out.
  void attempt(const std::function<void(const Poll&)>& request, const Poll& poll);

  std::shared_ptr<const Host> host_;
  std::string prefix_;
  int rank_;
  bool is_broken_ = false;
};

/// Collective. Finds the ranks that share a host, and has each host's speaker serve a store for
/// them. A rank for which that fails just goes without. Requires a group that has a Combiner.
void set_up_hosts(Session& session, Combiner& combiner);

}  // namespace shardkeep
