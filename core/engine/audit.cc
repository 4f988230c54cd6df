#include "engine/audit.h"

#include <algorithm>

#include "format/manifest_json.h"
#include "plan/proof.h"

namespace shardkeep {
namespace {

struct Summary {
  std::vector<Receipt> receipts;
  ReplicaDigests replicas;

  static auto fields(auto& self) { return std::tie(self.receipts, self.replicas); }
};

struct Doubts {
  bool about_pieces = false;
  /// Of holders whose replicas differ, in ascending order.
  std::vector<int> groups;

  static auto fields(auto& self) { return std::tie(self.about_pieces, self.groups); }
};

void explain(Session& session, const Manifest& manifest, const Evidence& evidence,
             const Doubts& doubts, bool lenient) {
  std::pair<std::vector<PieceId>, std::vector<Replica>> details;
  for (const WrittenFile& file : evidence.written) {
    if (!doubts.about_pieces) break;
    for (const Item& item : file.items) details.first.push_back(item.id);
  }
  std::ranges::copy_if(
      evidence.replicas, std::back_inserter(details.second), [&](const Replica& one) {
        return std::ranges::binary_search(doubts.groups, manifest.group_of(one.id));
      });
  session.warn(session.exchange(details, [&](auto all) -> std::vector<std::string> {
    std::vector<PieceId> written;
    std::vector<std::vector<Replica>> replicas;
    for (auto& [pieces, some] : all) {
      written.insert(written.end(), pieces.begin(), pieces.end());
      replicas.push_back(std::move(some));
    }
    if (doubts.about_pieces) fail_for_tally(manifest, written);
    const std::vector<std::string> differing = find_differing(manifest, replicas);
    if (differing.empty()) return {};
    const std::string finding = "replicas that should be equal differ in " + short_list(differing);
    if (!lenient) fail(finding, "; give each rank's its own key, or wrap it in shardkeep.PerRank");
    return {finding + "; each piece is stored from one of them only"};
  }));
}

}  // namespace

std::string audit(Session& session, const Manifest& manifest, const Evidence& evidence,
                  bool lenient, const std::function<const PlacedItems&()>& placed) {
  Summary own{{}, digest_replicas(manifest, evidence.replicas)};
  for (const WrittenFile& file : evidence.written) {
    own.receipts.push_back(Receipt::of(manifest, file));
  }
  std::string text;
  const Doubts doubts = session.exchange(own, [&](const std::vector<Summary>& all) {
    std::vector<Receipt> receipts;
    ReplicaDigests digests;
    for (const Summary& one : all) {
      receipts.insert(receipts.end(), one.receipts.begin(), one.receipts.end());
      digests.insert(digests.end(), one.replicas.begin(), one.replicas.end());
    }
    Doubts found{!tallies_agree(manifest, receipts), find_divided_groups(std::move(digests))};
    if (found.about_pieces) return found;
    text = encode_manifest(manifest, complete_files(manifest, placed(), receipts));
    decode_manifest(text);  // never commit what a load would refuse
    return found;
  });
  if (doubts.about_pieces || !doubts.groups.empty()) {
    explain(session, manifest, evidence, doubts, lenient);
  }
  return text;
}

}  // namespace shardkeep
