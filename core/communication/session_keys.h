// The names of all keys that a session uses. communication/session.h explains the protocol.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

/// A session's id, and the keys below it. Only hello() and welcome() are of use without an id.
class SessionKeys {
 public:
  static std::string hello(int rank) { return "hello/" + std::to_string(rank); }
  static std::string welcome(const std::string& nonce) { return "welcome/" + nonce; }

  /// Empty before this rank has been welcomed, after it has left, and in a group of one.
  [[nodiscard]] const std::string& id() const { return id_; }
  void set_id(std::string id) { id_ = std::move(id); }

  [[nodiscard]] Group::Keys messages(int round, const std::vector<int>& ranks) const {
    return by_rank(in_round(round), ranks);
  }
  [[nodiscard]] std::string common_reply(int round) const { return in_round(round) + "/reply"; }
  [[nodiscard]] Group::Keys replies(int round, const std::vector<int>& ranks) const {
    return by_rank(common_reply(round), ranks);
  }
  [[nodiscard]] std::string offer(int round) const { return in_round(round) + "/offer"; }
  [[nodiscard]] std::string abort() const { return id_ + "/abort"; }
  [[nodiscard]] std::string heartbeat() const { return id_ + "/heartbeat"; }
  [[nodiscard]] std::string link(int number) const {
    return id_ + "/link" + std::to_string(number);
  }
  [[nodiscard]] Group::Keys goodbyes(const std::vector<int>& ranks) const {
    return by_rank(id_ + "/bye", ranks);
  }

 private:
  [[nodiscard]] std::string in_round(int round) const { return id_ + "/" + std::to_string(round); }

  static Group::Keys by_rank(const std::string& prefix, const std::vector<int>& ranks) {
    Group::Keys keys;
    keys.reserve(ranks.size());
    for (const int rank : ranks) keys.push_back(prefix + "/" + std::to_string(rank));
    return keys;
  }

  std::string id_;
};

}  // namespace shardkeep
