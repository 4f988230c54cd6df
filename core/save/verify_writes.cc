#include "save/verify_writes.h"

#include "formats/native/manifest_json.h"
#include "save/plan/coverage_check.h"

namespace shardkeep {
namespace {

template <typename T>
std::vector<T> concatenated(const std::vector<std::vector<T>>& lists) {
  std::vector<T> all;
  for (const std::vector<T>& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// Collective. Throws, naming a piece that was not written, or was written twice.
void name_the_fault(Session& session, const Manifest& manifest,
                    const std::vector<WrittenFile>& written) {
  std::vector<PieceId> pieces;
  for (const WrittenFile& file : written) {
    for (const Item& item : file.items) pieces.push_back(item.id);
  }
  session.gather(pieces,
                 [&](const auto& all) -> bool { fail_for_piece_sum(manifest, concatenated(all)); });
}

}  // namespace

std::string verify_writes(Session& session, const Manifest& manifest,
                          const std::vector<WrittenFile>& written,
                          const std::function<const PlacedItems&()>& placed) {
  std::vector<FileReceipt> local;
  local.reserve(written.size());
  for (const WrittenFile& file : written) local.push_back(FileReceipt::of(manifest, file));
  std::string text;
  const bool is_whole = session.gather(local, [&](const auto& all) {
    const std::vector<FileReceipt> receipts = concatenated(all);
    if (!piece_sums_agree(manifest, receipts)) return false;
    text = encode_manifest(manifest, complete_files(manifest, placed(), receipts));
    decode_manifest(text);  // throws, so that nothing is committed which a load would refuse
    return true;
  });
  if (!is_whole) name_the_fault(session, manifest, written);
  return text;
}

}  // namespace shardkeep
