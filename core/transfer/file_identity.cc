// Each leader samples or fingerprints its files, and rank 0 compares the results.
#include "transfer/file_identity.h"

#include <algorithm>
#include <map>

#include "base/crc32.h"
#include "base/workers.h"

namespace shardkeep {
namespace {

/// What one host reports of one of its data files.
struct FileDigest {
  int file = 0;
  std::string sample = {};
  /// Only for a file on the host's own disk.
  std::optional<Fingerprint> whole = {};

  static auto fields(auto& self) { return std::tie(self.file, self.sample, self.whole); }
};

/// Whether the leader `rank` has the file, and some other leader has it too.
bool is_on_another_host_too(const FileLocations& locations, int rank, int file) {
  if (!locations.is_partial()) return true;
  const auto is_other_holder = [&](int leader) {
    return leader != rank && locations.has(leader, file);
  };
  return locations.has(rank, file) && std::ranges::any_of(locations.leaders(), is_other_holder);
}

}  // namespace

std::string sample_file(Store& store, const std::string& name) {
  const auto file = open_if_present(store, name);
  if (!file) return "";
  const std::int64_t bytes = std::min(file->size(), limits::kBlockBytes);
  std::vector<FileReader::Range> windows(limits::kFileSampleWindows, {0, bytes});
  for (std::int64_t i = 0; i < std::ssize(windows); ++i) {
    windows[i].first = (file->size() - bytes) * i / (std::ssize(windows) - 1);
  }
  file->expect(windows);
  std::string sample = std::to_string(file->size());
  for (const FileReader::Range& window : windows) {
    append_as<std::uint32_t>(sample, crc32(bytes_of(read_range(*file, window.first, bytes))));
  }
  return sample;
}

Fingerprint fingerprint_file(Store& store, const std::string& name,
                             const std::function<void()>& on_progress) {
  const auto file = store.open(name);
  const Buffer buffer(limits::kTransferBytes);
  std::vector<BlockSums> sums(count_blocks(file->size()));
  for (std::int64_t at = 0; at < file->size(); at += buffer.size()) {
    PollScope::poll();
    const MutableBytes part = buffer.slice(0, std::min(buffer.size(), file->size() - at));
    file->read(at, part);
    sum_blocks(part, std::span(sums).subspan(count_blocks(at), count_blocks(std::ssize(part))));
    on_progress();
  }
  return Fingerprint::of_sums(sums, file->size());
}

void fail_for_different_files(const std::string& name, int one_rank, int another_rank) {
  fail(ErrorCode::Conflict, "rank ", one_rank, " and rank ", another_rank, " see a different ",
       name.empty() ? "file" : name,
       ", so their hosts hold different checkpoints; remove the stale one");
}

void require_same_files(Session& session, Store& store, const Manifest& manifest,
                        const FileLocations& locations, bool is_leader) {
  const bool is_shared = store.traits().is_remote || store.traits().is_on_network;
  const bool compares = is_leader && (!is_shared || locations.is_partial());
  std::vector<FileDigest> digests;
  for (int file = 0; compares && file < std::ssize(manifest.files); ++file) {
    if (is_on_another_host_too(locations, session.rank(), file)) digests.push_back({.file = file});
  }
  Workers(std::min(usable_threads(), limits::kDiskReads), digests.size(), [&](const auto& context) {
    FileDigest& digest = digests[context.task];
    const std::string name = manifest.file_name(digest.file);
    digest.sample = sample_file(store, name);
    if (is_shared) return;
    digest.whole = fingerprint_file(store, name, [&] { session.note_progress(); });
  }).wait(session.poll());

  session.gather(digests, [&](const std::vector<std::vector<FileDigest>>& all) {
    std::map<int, std::pair<int, const FileDigest*>> first_seen;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      for (const FileDigest& one : all[rank]) {
        const auto [finder, first] = first_seen.try_emplace(one.file, rank, &one).first->second;
        const bool has_both = first->whole && one.whole;
        if (first->sample == one.sample && (!has_both || first->whole == one.whole)) continue;
        fail_for_different_files(manifest.files.at(one.file).name, finder, rank);
      }
    }
    return true;
  });
}

}  // namespace shardkeep
