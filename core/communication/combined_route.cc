// Followers append to one roll, by way of their host's speaker, and rank 0 reads that.
#include "communication/combined_route.h"

#include <algorithm>
#include <charconv>

#include "base/limits.h"
#include "base/wire.h"
#include "communication/bundle.h"
#include "communication/host_relay.h"

namespace shardkeep {
namespace {

using Slot = HostRelay::Slot;

/// One record of a roll.
struct RollRecord {
  enum class Place : std::uint8_t { Here, InInbox, UnderPostersKey };

  /// The ranks whose messages the bundle has. The first is the one that has posted it.
  std::vector<int> ranks = {};
  Place place = Place::Here;
  std::string bundle = {};

  static auto fields(auto& self) { return std::tie(self.ranks, self.place, self.bundle); }
};

/// The items of a value to which each was appended by itself.
template <typename Item>
std::vector<Item> decode_appended(const std::optional<std::string>& value) {
  std::vector<Item> items;
  wire::Decoder decoder(value ? std::string_view(*value) : "");
  while (!decoder.is_at_end()) decoder.get(items.emplace_back());
  return items;
}

/// The last byte of the value under ID/N/reply.
enum ReplyForm : char { Common = 'c', Table = 't', UnderOwnKeys = 'k' };

/// An id's two parts: the group's random number with a dash, and the count.
std::pair<std::string_view, std::int64_t> split_id(std::string_view id) {
  const std::size_t digits = id.rfind('-') + 1;
  std::int64_t count = 0;
  std::from_chars(id.data() + digits, id.data() + id.size(), count);
  return {id.substr(0, digits), count};
}

/// Whether `id` is of a later session than `earlier`, in the same run of the job.
bool follows(std::string_view id, std::string_view earlier) {
  return split_id(id).first == split_id(earlier).first &&
         split_id(id).second > split_id(earlier).second;
}

class CombinedRoute final : public Route {
 public:
  explicit CombinedRoute(const Context& context)
      : Route(context),
        relay_(make_relay()),
        next_abort_check_(clock().now() + unrelayed_spacing()) {}

  // ---- A follower's side ----

  std::string await_id(const Polls& polls) override {
    std::string& last = group().history().last_session_id;
    const auto is_new = [&](const std::string& id) { return follows(id, last); };
    last = last.empty() ? ask_for_id(polls)
                        : await_relayed({.key = SessionKeys::kCurrent,
                                         .slot = Slot::Current,
                                         .stamp = last,
                                         .accepts = is_new},
                                        polls);
    return last;
  }

  void post(int round, std::string message, const Polls& polls) override {
    const std::string stamp = keys().in_round(round);
    if (relay_.has_speaker() && is_taken_by_speaker(stamp, message, polls)) return;
    Bundle bundle{{group().rank(), std::move(message)}};
    const std::vector<int> added = add_members(stamp, bundle, polls);
    post_bundle(round, bundle, polls.requesting);
    if (relay_.is_speaker()) relay_.put(Slot::Sent, stamp, wire::encode(added), polls.requesting);
  }

  std::string await_reply(int round, bool /*is_own*/, const Polls& polls) override {
    // No reply can come before all have posted, so a look at once would be wasted.
    if (!relay_.has_speaker()) clock().sleep(request_spacing());
    std::string reply = await_relayed({.key = keys().common_reply(round),
                                       .slot = Slot::Reply,
                                       .stamp = keys().in_round(round),
                                       .accepts = [](const auto& value) { return !value.empty(); }},
                                      polls);
    const char form = reply.back();
    reply.pop_back();
    if (form == Table) return unpack_reply(reply, group().rank());
    return form == Common ? reply : await(keys().replies(round, {group().rank()}).front(), polls);
  }

  [[nodiscard]] std::string reply_key(int round, bool /*is_own*/) const override {
    return keys().common_reply(round);
  }

  // ---- Rank 0's side ----

  std::string begin(const Poll& poll) override {
    std::string& last = group().history().last_session_id;
    forget_welcomes();
    // At first all followers say hello. Later, only one that has missed every earlier call does.
    next_hellos_ = clock().now() + (last.empty() ? Clock::Duration{0} : limits::kRelayPatience / 8);
    if (last.empty()) last = to_hex(clock().random(), 16) + "-0";
    last = concat(split_id(last).first, split_id(last).second + 1);
    mailbox().post({{SessionKeys::kCurrent, last}}, poll);
    return last;
  }

  void look(int round, std::vector<int>& awaited, Messages& messages, Group::Keys& spent,
            const Poll& poll) override {
    std::vector<RollRecord> roll = read_roll(round, poll);
    remove_posters(roll, awaited);
    if (awaited.empty()) {
      unpack_all(round, std::move(roll), messages, spent, poll);
    } else if (round == 0 && clock().now() >= next_hellos_) {
      const Clock::Duration start = clock().now();
      welcome(awaited, peek_hellos(awaited, poll), spent, poll);
      next_hellos_ = clock().now() + (clock().now() - start);
    }
  }

  void reply(int round, Messages& replies, bool are_own, Group::Keys& spent,
             const Poll& poll) override {
    Group::Entries entries;
    std::string common = are_own ? pack_replies(replies) + char{Table} : replies[0] + char{Common};
    if (are_own && common.size() > limits::kBundleBytes) {
      common = {UnderOwnKeys};
      for (std::string& key : keys().replies(round, followers())) {
        entries.emplace_back(std::move(key), std::move(replies.at(entries.size() + 1)));
      }
    }
    entries.emplace_back(keys().common_reply(round), std::move(common));
    for (const auto& entry : entries) spent.push_back(entry.first);
    mailbox().post(entries, poll);
  }

  [[nodiscard]] Group::Keys message_keys(int round) const override {
    return {keys().inbox(round), keys().roll(round)};
  }

  // ---- Any rank ----

  std::vector<int> find_absent(int round, const Poll& poll) override {
    std::vector<int> absent = followers();
    remove_posters(read_roll(round, poll), absent);
    return absent;
  }

  [[nodiscard]] Clock::Duration request_spacing() const override {
    const int askers = relay_.speakers().value_or(group().size());
    // Rank 0 is alone in its wait, but what it reads grows with the job.
    return std::max(limits::kShortestSleep,
                    limits::kStoreTimePerLook * askers / (group().rank() == 0 ? 8 : 1));
  }

  void note_hosts() override { relay_ = make_relay(); }

  bool may_have_failed(const Poll& poll) override {
    if (!relay_.has_speaker() || relay_.get(Slot::Failed, keys().id(), poll)) return true;
    if (clock().now() < next_abort_check_) return false;
    next_abort_check_ = clock().now() + unrelayed_spacing();
    return true;
  }

  void note_failure(const Poll& poll) override {
    relay_.put(Slot::Failed, keys().id(), "", poll);
    has_failed_ = true;
    // A follower that comes too late is to wait for the next call.
    if (relay_.is_speaker()) relay_.put(Slot::Current, /*stamp=*/"", "", poll);
    if (group().rank() == 0) mailbox().erase({SessionKeys::kCurrent}, poll);
  }

 private:
  /// A value of the shared store that speakers copy to their hosts.
  struct Relayed {
    std::string key;
    Slot slot;
    std::string stamp;
    std::function<bool(const std::string&)> accepts;
  };

  [[nodiscard]] HostRelay make_relay() const {
    return {group().combiner()->host(), group().key_prefix(), group().rank()};
  }

  /// How often a rank that has a speaker asks the shared store, in case the speaker is stuck.
  [[nodiscard]] Clock::Duration unrelayed_spacing() const {
    return std::max<Clock::Duration>(limits::kRelayPatience,
                                     10 * limits::kStoreTimePerLook * group().size());
  }

  std::string await_relayed(const Relayed& wanted, const Polls& polls) {
    std::optional<std::string> value;
    const auto is_in_store = [&] {
      value = std::move(mailbox().peek({wanted.key}, polls.requesting).front());
      return value && wanted.accepts(*value);
    };
    bool has_value = false;
    Clock::Duration next_look = clock().now() + unrelayed_spacing();
    const auto has_word = [&] {
      value = relay_.get(wanted.slot, wanted.stamp, polls.requesting);
      has_value = value && !value->empty();
      if (value || !relay_.has_speaker()) return true;
      if (clock().now() < next_look) return false;
      next_look = clock().now() + unrelayed_spacing();
      return has_value = is_in_store();
    };
    if (relay_.has_speaker()) wait_until(has_word, polls.waiting, limits::kShortestSleep);
    if (!has_value) wait_until(is_in_store, polls.waiting);
    std::string result = std::move(value).value_or("");
    if (relay_.is_speaker()) {
      const bool fits = result.size() <= limits::kRelayedBytes;
      relay_.put(wanted.slot, wanted.stamp, fits ? result : "", polls.requesting);
    }
    return result;
  }

  /// Offers a message to the speaker, and returns whether that has posted it in time.
  bool is_taken_by_speaker(const std::string& stamp, const std::string& message,
                           const Polls& polls) {
    const bool fits = message.size() <= limits::kRelayedBytes;
    // The speaker also has to hear of a message that it is not to carry, so as not to wait for it.
    relay_.put_message(stamp, wire::encode(fits ? std::optional(message) : std::nullopt),
                       polls.requesting);
    if (!fits) return false;
    // The speaker waits half as long for the others as they do for it.
    const Clock::Duration end = clock().now() + patience();
    std::optional<std::string> sent;
    const auto has_word = [&] {
      sent = relay_.get(Slot::Sent, stamp, polls.requesting);
      return sent || !relay_.has_speaker() || clock().now() >= end;
    };
    wait_until(has_word, polls.waiting, limits::kShortestSleep);
    return sent && std::ranges::count(wire::decode<std::vector<int>>(*sent), group().rank()) > 0;
  }

  /// On a speaker: adds the messages that its members offer in time, and returns those members.
  std::vector<int> add_members(const std::string& stamp, Bundle& bundle, const Polls& polls) {
    std::vector<int> awaited = relay_.members();
    std::vector<int> added;
    const auto has_come = [&](int rank) {
      const auto offered = relay_.get_message(rank, stamp, polls.requesting);
      if (!offered) return false;
      if (auto message = wire::decode<std::optional<std::string>>(*offered)) {
        bundle.emplace_back(added.emplace_back(rank), std::move(*message));
      }
      return true;
    };
    const Clock::Duration end = clock().now() + (patience() / 2);
    const auto have_all_come = [&] {
      std::erase_if(awaited, has_come);
      return awaited.empty() || !relay_.is_speaker() || clock().now() >= end;
    };
    wait_until(have_all_come, polls.waiting, limits::kShortestSleep);
    return added;
  }

  /// After a failure, some ranks are likely to be gone, and the goodbyes have little time.
  [[nodiscard]] Clock::Duration patience() const {
    return Clock::Duration(limits::kRelayPatience) / (has_failed_ ? 4 : 1);
  }

  void post_bundle(int round, const Bundle& bundle, const Poll& poll) {
    RollRecord record{.bundle = pack_bundle(bundle)};
    for (const auto& [rank, message] : bundle) record.ranks.push_back(rank);
    Group::Entries appended;
    if (record.bundle.size() > limits::kBundleBytes) {
      record.place = RollRecord::Place::UnderPostersKey;
      const std::string key = keys().messages(round, {group().rank()}).front();
      mailbox().post({{key, std::exchange(record.bundle, {})}}, poll);
    } else if (record.bundle.size() > limits::kRollBundleBytes) {
      record.place = RollRecord::Place::InInbox;
      appended.emplace_back(keys().inbox(round), wire::encode(std::exchange(record.bundle, {})));
    }
    appended.emplace_back(keys().roll(round), wire::encode(record));
    for (auto& [key, value] : appended) key.insert(0, group().key_prefix());
    group().combiner()->append(appended, poll);
  }

  std::vector<RollRecord> read_roll(int round, const Poll& poll) {
    return decode_appended<RollRecord>(group().get({keys().roll(round)}, poll).front());
  }

  /// Removes from `ranks` those whose messages have been posted.
  void remove_posters(const std::vector<RollRecord>& roll, std::vector<int>& ranks) const {
    std::vector<bool> has_posted(group().size());
    for (const RollRecord& record : roll) {
      for (const int rank : record.ranks) has_posted[checked_rank(rank)] = true;
    }
    std::erase_if(ranks, [&](int rank) { return has_posted[rank]; });
  }

  /// Fills `messages` from a roll that is complete, and from the places that it refers to.
  void unpack_all(int round, std::vector<RollRecord> roll, Messages& messages, Group::Keys& spent,
                  const Poll& poll) {
    using enum RollRecord::Place;
    std::vector<std::string> bundles;
    if (std::ranges::count(roll, InInbox, &RollRecord::place) > 0) {
      bundles = decode_appended<std::string>(group().get({keys().inbox(round)}, poll).front());
    }
    std::vector<int> posters;  // of the bundles that have keys of their own
    for (RollRecord& record : roll) {
      if (record.place == Here) bundles.push_back(std::move(record.bundle));
      if (record.place == UnderPostersKey) posters.push_back(record.ranks.at(0));
    }
    const Group::Keys own_keys = keys().messages(round, posters);
    spent.insert(spent.end(), own_keys.begin(), own_keys.end());
    for (auto& bundle : mailbox().peek(own_keys, poll)) {
      bundles.push_back(std::move(bundle).value_or(""));
    }
    for (const std::string& bundle : bundles) {
      for (auto& [rank, message] : unpack_bundle(bundle)) {
        messages[checked_rank(rank)] = std::move(message);
      }
    }
  }

  [[nodiscard]] int checked_rank(int rank) const {
    if (rank > 0 && rank < group().size()) return rank;
    fail(ErrorCode::Mismatch, "a message between ranks is malformed: it names rank ", rank);
  }

  HostRelay relay_;
  Clock::Duration next_abort_check_;
  Clock::Duration next_hellos_{0};
  bool has_failed_ = false;
};

}  // namespace

std::unique_ptr<Route> make_combined_route(const Route::Context& context) {
  return std::make_unique<CombinedRoute>(context);
}

}  // namespace shardkeep
