#include "communication/dedup_gather.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <unordered_map>

#include "base/fingerprint.h"

namespace shardkeep {
namespace {

constexpr std::size_t kPartDigestBytes = 2 * sizeof(std::uint64_t);

}  // namespace

DedupGather DedupGather::of(const std::vector<Parts>& messages) {
  std::vector<std::string> digests(messages.size());
  std::ranges::transform(messages, digests.begin(), digest);
  DedupGather pool;
  const auto asked = pool.ask(digests);
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (const int position : asked[rank]) pool.parts.push_back(messages[rank][position]);
  }
  return pool;
}

std::string DedupGather::digest(const Parts& message) {
  std::string digest;
  for (const std::string& part : message) {
    const Fingerprint print = Fingerprint::of(bytes_of(part));
    append_as<std::uint64_t>(digest, print.low);
    append_as<std::uint64_t>(digest, print.high);
  }
  return digest;
}

std::vector<std::vector<int>> DedupGather::ask(const std::vector<std::string>& digests) {
  std::unordered_map<std::string_view, int> numbers;
  std::vector<std::vector<int>> asked(digests.size());
  by_rank.assign(digests.size(), {});
  for (std::size_t rank = 0; rank < digests.size(); ++rank) {
    const std::string_view digest = digests[rank];
    by_rank[rank].reserve(digest.size() / kPartDigestBytes);
    for (std::size_t at = 0; at < digest.size(); at += kPartDigestBytes) {
      const auto [entry, is_new] =
          numbers.try_emplace(digest.substr(at, kPartDigestBytes), numbers.size());
      if (is_new) asked[rank].push_back(static_cast<int>(at / kPartDigestBytes));
      by_rank[rank].push_back(entry->second);
    }
  }
  return asked;
}

void DedupGather::take(std::vector<Parts> given) {
  for (Parts& some : given) std::ranges::move(some, std::back_inserter(parts));
}

}  // namespace shardkeep
