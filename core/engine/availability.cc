#include "engine/availability.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/crc32.h"
#include "format/file_names.h"

namespace shardkeep {

Availability::Availability(std::vector<int> leaders, std::vector<std::string> absent, int copies)
    : leaders_(std::move(leaders)),
      absent_(std::move(absent)),
      is_partial_(std::ranges::any_of(absent_, [](const auto& bits) { return !bits.empty(); })),
      has_spares_(copies > 1 && std::ranges::max(leaders_) > 0) {}

bool Availability::has(int rank, int file) const {
  const std::string& bits = absent_[leaders_[rank]];
  return bits.empty() || (bits[file / 8] & (1 << (file % 8))) == 0;
}

int Availability::source(int file, int writer, int rank, int attempt) const {
  if (attempt == 0 && has(rank, file)) return rank;
  std::vector<int> tried;
  if (has(rank, file)) tried.push_back(leaders_[rank]);
  // Starting from the writer spreads the serving as evenly as the writing was spread.
  const auto ranks = static_cast<int>(leaders_.size());
  for (int step = 0; step < ranks; ++step) {
    const int other = (writer + step) % ranks;
    if (!has(other, file) || std::ranges::count(tried, leaders_[other]) > 0) continue;
    if (std::ssize(tried) == attempt) return other;
    tried.push_back(leaders_[other]);
  }
  return kNone;
}

std::string find_absent_files(Store& store, const Manifest& manifest,
                              std::optional<std::vector<std::string>> data_names) {
  const std::string directory = manifest.format == Format::Own ? data_directory(manifest.id) : "";
  if (manifest.format == Format::StockDcp || (manifest.format == Format::Own && !data_names)) {
    data_names = store.list(directory);
  }
  std::unordered_set<std::string> listed;
  for (const std::string& name : data_names.value_or(std::vector<std::string>{})) {
    listed.insert(directory.empty() ? name : concat(directory, "/", name));
  }
  std::string absent;
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    // A listing can be stale, but an open of a never-used name cannot.
    const std::string name = manifest.file_name(file);
    if (listed.contains(name) || open_if_present(store, name)) continue;
    absent.resize(ceil_div(std::ssize(manifest.files), 8));
    absent[file / 8] = static_cast<char>(absent[file / 8] | (1 << (file % 8)));
  }
  return absent;
}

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

void fail_for_twins(const std::string& name, int one_rank, int another_rank) {
  fail("rank ", one_rank, " and rank ", another_rank, " see a different ",
       name.empty() ? "file" : name,
       ", so their hosts hold different checkpoints; remove the stale one");
}

void require_same_files(Session& session, Store& store, const Manifest& manifest, bool is_leader) {
  std::vector<std::pair<int, std::string>> samples;
  const Listing listing = is_leader ? Listing::of(store.list("")) : Listing{};
  const std::unordered_set<std::string> listed(listing.stock_data.begin(),
                                               listing.stock_data.end());
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    if (!listed.contains(manifest.file_name(file))) continue;
    session.poll()();
    samples.emplace_back(file, sample_file(store, manifest.file_name(file)));
  }
  session.exchange(samples, [&](const auto& all) {
    std::map<int, std::pair<int, std::string>> first_seen;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      for (const auto& [file, sample] : all[rank]) {
        const auto& first = first_seen.try_emplace(file, rank, sample).first->second;
        if (first.second != sample) fail_for_twins(manifest.file_name(file), first.first, rank);
      }
    }
    return 0;
  });
}

}  // namespace shardkeep
