// Parts are told apart by their fingerprints.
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
  DedupGather gathered;
  const auto to_send = gathered.choose_senders(digests);
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (const int position : to_send[rank]) gathered.parts.push_back(messages[rank][position]);
  }
  return gathered;
}

std::string DedupGather::digest(const Parts& message) {
  std::string digest;
  for (const std::string& part : message) {
    const Fingerprint fingerprint = Fingerprint::of(bytes_of(part));
    append_as<std::uint64_t>(digest, fingerprint.low);
    append_as<std::uint64_t>(digest, fingerprint.high);
  }
  return digest;
}

std::vector<std::vector<int>> DedupGather::choose_senders(const std::vector<std::string>& digests) {
  std::unordered_map<std::string_view, int> numbers;
  std::vector<std::vector<int>> to_send(digests.size());
  by_rank.assign(digests.size(), {});
  for (std::size_t rank = 0; rank < digests.size(); ++rank) {
    const std::string_view digest = digests[rank];
    by_rank[rank].reserve(digest.size() / kPartDigestBytes);
    for (std::size_t at = 0; at < digest.size(); at += kPartDigestBytes) {
      const auto [entry, is_new] =
          numbers.try_emplace(digest.substr(at, kPartDigestBytes), numbers.size());
      if (is_new) to_send[rank].push_back(static_cast<int>(at / kPartDigestBytes));
      by_rank[rank].push_back(entry->second);
    }
  }
  return to_send;
}

void DedupGather::receive(std::vector<Parts> sent) {
  for (Parts& some : sent) std::ranges::move(some, std::back_inserter(parts));
}

}  // namespace shardkeep
