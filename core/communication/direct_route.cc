// Every follower posts and polls by itself, and rank 0 reads each key.
#include "communication/direct_route.h"

#include <algorithm>

#include "base/limits.h"

namespace shardkeep {
namespace {

/// The members of `ranks` that have no value at their position in `values`.
std::vector<int> ranks_without(const Group::Values& values, const std::vector<int>& ranks) {
  std::vector<int> absent;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (!values[i]) absent.push_back(ranks[i]);
  }
  return absent;
}

class DirectRoute final : public Route {
 public:
  using Route::Route;

  std::string await_id(const Polls& polls) override { return ask_for_id(polls); }

  void post(int round, std::string message, const Polls& polls) override {
    mailbox().post({{keys().messages(round, {group().rank()}).front(), std::move(message)}},
                   polls.requesting);
  }

  std::string await_reply(int round, bool is_own, const Polls& polls) override {
    return await(reply_key(round, is_own), polls);
  }

  [[nodiscard]] std::string reply_key(int round, bool is_own) const override {
    return is_own ? keys().replies(round, {group().rank()}).front() : keys().common_reply(round);
  }

  std::string begin(const Poll& /*poll*/) override {
    forget_welcomes();
    return to_hex(clock().random(), 16);
  }

  void look(int round, std::vector<int>& awaited, Messages& messages, Group::Keys& spent,
            const Poll& poll) override {
    // The hellos are read first. A rank may post its message, fail, and say hello for its next
    // call. Whoever sees that hello then also sees the message, and does not welcome the rank
    // again.
    Group::Values hellos = round == 0 ? peek_hellos(awaited, poll) : Group::Values(awaited.size());
    Group::Values arrived = mailbox().peek(keys().messages(round, awaited), poll);
    for (std::size_t i = 0; i < awaited.size(); ++i) {
      auto& message = arrived[i];
      if (!message) continue;
      messages[awaited[i]] = std::move(*message);
      hellos[i].reset();
    }
    welcome(awaited, hellos, spent, poll);
    awaited = ranks_without(arrived, awaited);
  }

  void reply(int round, Messages& replies, bool are_own, Group::Keys& spent,
             const Poll& poll) override {
    Group::Entries entries;
    if (are_own) {
      for (std::string& key : keys().replies(round, followers())) {
        entries.emplace_back(std::move(key), std::move(replies.at(entries.size() + 1)));
      }
    } else {
      entries.emplace_back(keys().common_reply(round), replies.front());
    }
    for (const auto& entry : entries) spent.push_back(entry.first);
    mailbox().post(entries, poll);
  }

  [[nodiscard]] Group::Keys message_keys(int round) const override {
    return keys().messages(round, followers());
  }

  std::vector<int> find_absent(int round, const Poll& poll) override {
    return ranks_without(mailbox().peek(message_keys(round), poll), followers());
  }

  [[nodiscard]] Clock::Duration request_spacing() const override {
    const int askers = group().rank() == 0 ? 1 : group().size();
    return std::max(limits::kShortestSleep, limits::kStoreTimePerLook * askers);
  }
};

}  // namespace

std::unique_ptr<Route> make_direct_route(const Route::Context& context) {
  return std::make_unique<DirectRoute>(context);
}

}  // namespace shardkeep
