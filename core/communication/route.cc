// What both routes share: waiting, and the handshake by which a follower learns a session's id.
#include "communication/route.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "base/limits.h"

namespace shardkeep {

void Route::wait_until(const std::function<bool()>& done, const Poll& poll,
                       Clock::Duration spacing) const {
  const Clock::Duration start = clock().now();
  while (!done()) {
    poll();
    // A fixed share of the wait so far: short waits stay short, and long ones spare the store.
    const auto share =
        std::min<Clock::Duration>((clock().now() - start) / 16, limits::kPollInterval);
    clock().sleep(std::max(share, spacing));
  }
}

std::vector<int> Route::followers() const {
  std::vector<int> ranks(group().size() - 1);
  std::iota(ranks.begin(), ranks.end(), 1);
  return ranks;
}

std::string Route::await(const std::string& key, const Polls& polls) const {
  std::string message;
  const auto has_come = [&] {
    auto found = std::move(mailbox().peek({key}, polls.requesting).front());
    if (found) message = std::move(*found);
    return found.has_value();
  };
  // Any follower may be in this wait, and not only those that speak for a host.
  wait_until(has_come, polls.waiting,
             std::max(limits::kShortestSleep, limits::kStoreTimePerLook * group().size()));
  return message;
}

std::string Route::ask_for_id(const Polls& polls) const {
  const std::string nonce = to_hex(clock().random(), 16);
  const std::string hello = SessionKeys::hello(group().rank());
  mailbox().post({{hello, nonce}}, polls.requesting);
  std::string id = await(SessionKeys::welcome(nonce), polls);
  context_.keys->set_id(id);  // so that a failure from here on reaches the others
  mailbox().erase({hello}, polls.requesting);
  return id;
}

Group::Values Route::peek_hellos(const std::vector<int>& ranks, const Poll& poll) const {
  Group::Keys hellos;
  std::ranges::transform(ranks, std::back_inserter(hellos), SessionKeys::hello);
  return mailbox().peek(hellos, poll);
}

void Route::welcome(const std::vector<int>& ranks, const Group::Values& hellos, Group::Keys& spent,
                    const Poll& poll) {
  Group::Entries welcomes;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const auto& nonce = hellos[i];
    if (!nonce || *nonce == welcomed_nonces_[ranks[i]]) continue;
    welcomed_nonces_[ranks[i]] = *nonce;
    welcomes.emplace_back(SessionKeys::welcome(*nonce), keys().id());
    spent.push_back(SessionKeys::welcome(*nonce));
  }
  mailbox().post(welcomes, poll);
}

}  // namespace shardkeep
