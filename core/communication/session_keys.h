// The names of all keys that a session uses. session.h and the two routes explain them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "communication/group.h"

namespace shardkeep {

/// A session's id, and the keys below it. Only the static ones are of use without an id.
class SessionKeys {
 public:
  static constexpr const char* kCurrent = "current";
  /// The goodbyes are posted as the messages of this round, to which there is no reply.
  static constexpr int kGoodbyeRound = -1;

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
  [[nodiscard]] std::string inbox(int round) const { return in_round(round) + "/inbox"; }
  [[nodiscard]] std::string roll(int round) const { return in_round(round) + "/roll"; }
  [[nodiscard]] std::string in_round(int round) const {
    return id_ + "/" + (round == kGoodbyeRound ? "bye" : std::to_string(round));
  }

 private:
  static Group::Keys by_rank(const std::string& prefix, const std::vector<int>& ranks) {
    Group::Keys keys;
    keys.reserve(ranks.size());
    for (const int rank : ranks) keys.push_back(prefix + "/" + std::to_string(rank));
    return keys;
  }

  std::string id_;
};

}  // namespace shardkeep
