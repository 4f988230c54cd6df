// Front and back coding of messages, and run-length coding of replies.
#include "communication/bundle.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "base/wire.h"

namespace shardkeep {
namespace {

/// One message of a bundle, as it differs from the one before.
struct BundleEntry {
  int rank = 0;
  std::size_t same_start = 0;
  std::size_t same_end = 0;
  std::string middle = {};

  static auto fields(auto& self) {
    return std::tie(self.rank, self.same_start, self.same_end, self.middle);
  }
};

struct ReplyTable {
  std::vector<std::string> distinct = {};
  /// A number of consecutive ranks, and the position of their reply.
  std::vector<std::pair<int, std::size_t>> runs = {};

  static auto fields(auto& self) { return std::tie(self.distinct, self.runs); }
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
    std::string_view rest = message;
    const std::size_t start = std::ranges::mismatch(rest, before).in1 - rest.begin();
    rest.remove_prefix(start);
    before.remove_prefix(start);
    const std::size_t end =
        std::mismatch(rest.rbegin(), rest.rend(), before.rbegin(), before.rend()).first -
        rest.rbegin();
    rest.remove_suffix(end);
    entries.push_back(
        {.rank = rank, .same_start = start, .same_end = end, .middle = std::string(rest)});
    before = message;
  }
  return wire::encode(entries);
}

Bundle unpack_bundle(std::string_view packed) {
  Bundle bundle;
  for (const auto& [rank, start, end, middle] : wire::decode<std::vector<BundleEntry>>(packed)) {
    const std::string_view before = bundle.empty() ? std::string_view() : bundle.back().second;
    if (start > before.size() || end > before.size() - start) fail_for_malformed_bundle();
    std::string message(before.substr(0, start));
    (message += middle) += before.substr(before.size() - end);
    bundle.emplace_back(rank, std::move(message));
  }
  return bundle;
}

std::string pack_replies(const std::vector<std::string>& replies) {
  ReplyTable table;
  std::unordered_map<std::string_view, std::size_t> positions;
  for (const std::string& reply : replies) {
    const auto [entry, is_new] = positions.try_emplace(reply, table.distinct.size());
    if (is_new) table.distinct.push_back(reply);
    if (table.runs.empty() || table.runs.back().second != entry->second) {
      table.runs.emplace_back(0, entry->second);
    }
    ++table.runs.back().first;
  }
  return wire::encode(table);
}

std::string unpack_reply(std::string_view packed, int rank) {
  auto table = wire::decode<ReplyTable>(packed);
  std::int64_t end = 0;
  for (const auto& [ranks, position] : table.runs) {
    end += ranks;
    if (rank < end && position < table.distinct.size()) return std::move(table.distinct[position]);
  }
  fail_for_malformed_bundle();
}

}  // namespace shardkeep
