// Parts are told apart by their fingerprints.
#include "communication/dedup_gather.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <unordered_map>

#include "base/fingerprint.h"
#include "base/wire.h"
#include "communication/bundle.h"

namespace shardkeep {
namespace {

constexpr std::size_t kPartDigestBytes = 2 * sizeof(std::uint64_t);

}  // namespace

DedupGather DedupGather::of(const std::vector<Parts>& messages) {
  std::vector<Offer> offers;
  offers.reserve(messages.size());
  for (const Parts& message : messages) offers.push_back(Offer::of(message, /*positions=*/{}));
  DedupGather gathered;
  const auto own_parts = gathered.find_own_parts(offers);
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (const int position : own_parts[rank]) gathered.parts.push_back(messages[rank][position]);
  }
  return gathered;
}

DedupGather::Offer DedupGather::Offer::of(const Parts& message, const std::vector<int>& positions) {
  Offer offer;
  for (const std::string& part : message) {
    const Fingerprint fingerprint = Fingerprint::of(bytes_of(part));
    append_as<std::uint64_t>(offer.digest, fingerprint.low);
    append_as<std::uint64_t>(offer.digest, fingerprint.high);
  }
  for (const int position : positions) {
    if (position < std::ssize(message)) offer.parts.emplace_back(position, message[position]);
  }
  return offer;
}

std::vector<std::vector<int>> DedupGather::find_own_parts(const std::vector<Offer>& offers) {
  std::unordered_map<std::string_view, int> numbers;
  std::vector<std::vector<int>> own_parts(offers.size());
  by_rank.assign(offers.size(), {});
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    const std::string_view digest = offers[rank].digest;
    const std::string_view before = rank == 0 ? std::string_view() : offers[rank - 1].digest;
    by_rank[rank].reserve(digest.size() / kPartDigestBytes);
    for (std::size_t at = 0; at < digest.size(); at += kPartDigestBytes) {
      const std::string_view part = digest.substr(at, kPartDigestBytes);
      // Most parts are those of the rank before, which spares the look-up.
      if (at < before.size() && before.substr(at, kPartDigestBytes) == part) {
        by_rank[rank].push_back(by_rank[rank - 1][at / kPartDigestBytes]);
        continue;
      }
      const auto [entry, is_new] = numbers.try_emplace(part, numbers.size());
      if (is_new) own_parts[rank].push_back(static_cast<int>(at / kPartDigestBytes));
      by_rank[rank].push_back(entry->second);
    }
  }
  return own_parts;
}

bool DedupGather::take_offered(std::vector<Offer> offers,
                               const std::vector<std::vector<int>>& own_parts) {
  Parts taken;
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    auto& offered = offers[rank].parts;
    for (const int position : own_parts[rank]) {
      const auto found =
          std::ranges::lower_bound(offered, position, {}, &std::pair<int, std::string>::first);
      if (found == offered.end() || found->first != position) return false;
      taken.push_back(std::move(found->second));
    }
  }
  parts = std::move(taken);
  return true;
}

void DedupGather::receive(std::vector<Parts> sent) {
  for (Parts& some : sent) std::ranges::move(some, std::back_inserter(parts));
}

std::string DedupGather::pack_own_parts(const std::vector<std::vector<int>>& own_parts) {
  std::vector<std::string> encoded;
  encoded.reserve(own_parts.size());
  for (const std::vector<int>& positions : own_parts) encoded.push_back(wire::encode(positions));
  return pack_replies(encoded);
}

std::vector<int> DedupGather::unpack_own_parts(const std::string& packed, int rank) {
  return wire::decode<std::vector<int>>(unpack_reply(packed, rank));
}

}  // namespace shardkeep
