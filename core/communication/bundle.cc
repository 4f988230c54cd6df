// Delta coding of messages, and run-length coding of replies.
#include "communication/bundle.h"

#include <algorithm>
#include <unordered_map>

#include "base/wire.h"

namespace shardkeep {
namespace {

/// A match that is shorter than this would save no room.
constexpr std::size_t kShortestMatch = 4;

/// One message of a bundle, as it differs from the one before.
struct BundleEntry {
  int rank = 0;
  /// In turn, a number of bytes that are as they were at that place, and some new bytes.
  std::vector<std::pair<std::size_t, std::string>> edits = {};
  /// How many bytes follow that the one before ended with.
  std::size_t same_end = 0;

  static auto fields(auto& self) { return std::tie(self.rank, self.edits, self.same_end); }
};

BundleEntry difference(int rank, std::string_view message, std::string_view before) {
  BundleEntry entry{.rank = rank};
  for (std::string_view end = before; !end.empty() && message.ends_with(end.back());) {
    end.remove_suffix(1);
    message.remove_suffix(1);
    ++entry.same_end;
  }
  const auto match_at = [&](std::size_t at) -> std::size_t {
    if (at >= before.size()) return 0;
    const std::string_view rest = message.substr(at);
    return std::ranges::mismatch(rest, before.substr(at)).in1 - rest.begin();
  };
  for (std::size_t at = 0; at < message.size();) {
    const std::size_t same = match_at(at);
    const std::size_t start = at += same;
    while (at < message.size() && match_at(at) < kShortestMatch) ++at;
    entry.edits.emplace_back(same, message.substr(start, at - start));
  }
  return entry;
}

/// The ranks that get one reply: `count` stretches of `length` ranks, which start `period` apart.
/// So "the first rank of every host" takes one entry, however many hosts there are.
struct Recipients {
  std::size_t reply = 0;
  int first = 0;
  int length = 0;
  int period = 0;
  int count = 1;

  [[nodiscard]] bool has(int rank) const {
    if (rank < first) return false;
    const std::int64_t distance = std::int64_t{rank} - first;
    return period <= 0 ? distance < length
                       : distance / period < count && distance % period < length;
  }
  /// Adds a later stretch of ranks, if it continues the series.
  bool extend(int start, int ranks) {
    if (ranks != length || (count > 1 && start != first + (count * period))) return false;
    if (count++ == 1) period = start - first;
    return true;
  }
  static auto fields(auto& self) {
    return std::tie(self.reply, self.first, self.length, self.period, self.count);
  }
};

struct ReplyTable {
  std::vector<std::string> distinct = {};
  std::vector<Recipients> recipients = {};

  static auto fields(auto& self) { return std::tie(self.distinct, self.recipients); }
};

[[noreturn]] void fail_for_malformed_bundle() {
  fail(ErrorCode::Mismatch,
       "a message between ranks is malformed; run one shardkeep version on all");
}

}  // namespace

std::string pack_bundle(const Bundle& bundle) {
  std::vector<BundleEntry> entries;
  entries.reserve(bundle.size());
  std::string_view before;
  for (const auto& [rank, message] : bundle) {
    entries.push_back(difference(rank, message, before));
    before = message;
  }
  return wire::encode(entries);
}

Bundle unpack_bundle(std::string_view packed) {
  Bundle bundle;
  for (const auto& [rank, edits, same_end] : wire::decode<std::vector<BundleEntry>>(packed)) {
    const std::string_view before = bundle.empty() ? std::string_view() : bundle.back().second;
    std::string message;
    for (const auto& [same, text] : edits) {
      const std::string_view kept = before.substr(std::min(message.size(), before.size()), same);
      if (kept.size() != same) fail_for_malformed_bundle();
      (message += kept) += text;
    }
    if (same_end > before.size()) fail_for_malformed_bundle();
    message += before.substr(before.size() - same_end);
    bundle.emplace_back(rank, std::move(message));
  }
  return bundle;
}

std::string pack_replies(const std::vector<std::string>& replies) {
  ReplyTable table;
  std::unordered_map<std::string_view, std::size_t> latest;  // each reply's last Recipients
  for (int start = 0, end = 0; start < std::ssize(replies); start = end) {
    while (end < std::ssize(replies) && replies[end] == replies[start]) ++end;
    const auto [entry, is_new] = latest.try_emplace(replies[start]);
    if (is_new) {
      table.distinct.push_back(replies[start]);
    } else if (table.recipients[entry->second].extend(start, end - start)) {
      continue;
    }
    const std::size_t reply =
        is_new ? table.distinct.size() - 1 : table.recipients[entry->second].reply;
    entry->second = table.recipients.size();
    table.recipients.push_back({.reply = reply, .first = start, .length = end - start});
  }
  return wire::encode(table);
}

std::string unpack_reply(std::string_view packed, int rank) {
  auto table = wire::decode<ReplyTable>(packed);
  for (const Recipients& ranks : table.recipients) {
    if (ranks.has(rank) && ranks.reply < table.distinct.size()) {
      return std::move(table.distinct[ranks.reply]);
    }
  }
  fail_for_malformed_bundle();
}

}  // namespace shardkeep
