#include "transfer/file_locations.h"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "manifest/file_names.h"

namespace shardkeep {

namespace {

using Names = std::vector<std::string>;

/// For each file, whether the listing of its directory has it.
std::vector<bool> find_listed(Store& store, const Manifest& manifest,
                              std::optional<Names> data_names) {
  std::vector<bool> is_listed(manifest.files.size());
  if (manifest.format == Format::Native) {
    if (!data_names) data_names = store.list(data_directory(manifest.id));
    for (const std::string& name : std::move(data_names).value_or(Names{})) {
      const int number = data_file_number(name).value_or(kNone);
      if (number != kNone && number < std::ssize(is_listed)) is_listed[number] = true;
    }
  } else if (manifest.format == Format::StockDcp) {
    const Names names = store.list("").value_or(Names{});
    const std::unordered_set<std::string_view> listed(names.begin(), names.end());
    for (std::size_t file = 0; file < is_listed.size(); ++file) {
      is_listed[file] = listed.contains(manifest.files[file].name);
    }
  }
  return is_listed;
}

bool has_sample_of_files(Store& store, const Manifest& manifest) {
  std::atomic<bool> has_all = true;
  for_each_request(store, limits::kSampledFiles, [&](std::size_t i) {
    const auto file =
        static_cast<int>((manifest.files.size() - 1) * i / (limits::kSampledFiles - 1));
    if (has_all && !open_if_present(store, manifest.file_name(file))) has_all = false;
  });
  return has_all;
}

}  // namespace

FileRanges find_absent_files(Store& store, const Manifest& manifest,
                             std::optional<Names> data_names) {
  const bool lists = manifest.format == Format::StockDcp || manifest.format == Format::Native;
  const std::vector<bool> is_listed = find_listed(store, manifest, std::move(data_names));
  FileRanges absent;
  int misses = 0;
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    // A listing can be stale, but an open of a never-used name cannot. A private directory lacks
    // nearly all files, so a listing that has been right so often is believed.
    const bool is_believed = lists && misses >= limits::kUnlistedFilesTried;
    if (is_listed[file] || (!is_believed && open_if_present(store, manifest.file_name(file))))
      continue;
    ++misses;
    if (absent.empty() || absent.back().second != file) absent.emplace_back(file, file);
    ++absent.back().second;
  }
  return absent;
}

FileLocations FileLocations::agree(Session& session, Store& store, const Manifest& manifest,
                                   const Leadership& leadership, std::optional<Names> data_names) {
  const bool is_leader = leadership.is_leader;
  const auto look = [&] {
    return is_leader ? find_absent_files(store, manifest, std::move(data_names)) : FileRanges{};
  };
  std::optional<FileRanges> absent;
  // For each of many hosts to list the files of all would be quadratic. If rank 0 has them all, and
  // every host a sample from end to end, then the directory is shared.
  if (!leadership.is_united && manifest.format == Format::Native && manifest.copies == 1 &&
      manifest.files.size() > limits::kListingPage) {
    if (session.rank() == 0) absent = look();
    const bool has_all =
        absent ? absent->empty() : !is_leader || has_sample_of_files(store, manifest);
    if (session.gather(static_cast<int>(has_all),
                       [](const auto& all) { return std::ranges::min(all); }) == 1) {
      return {};
    }
  }
  using Table = std::pair<std::vector<int>, std::vector<FileRanges>>;
  auto table = session.gather(absent ? *absent : look(), [&](auto all) -> std::optional<Table> {
    if (manifest.copies == 1 && std::ranges::all_of(all, &FileRanges::empty)) return std::nullopt;
    return Table{leadership.leaders, std::move(all)};
  });
  if (!table) return {};
  return {std::move(table->first), std::move(table->second), manifest.copies};
}

FileLocations::FileLocations(std::vector<int> leaders, std::vector<FileRanges> absent, int copies)
    : leaders_(std::move(leaders)),
      absent_(std::move(absent)),
      is_partial_(!std::ranges::all_of(absent_, &FileRanges::empty)),
      has_spares_(copies > 1 && std::ranges::any_of(leaders_, std::identity{})) {}

bool FileLocations::has(int rank, int file) const {
  if (!is_partial_) return true;
  const FileRanges& absent = absent_.at(leaders_.at(rank));
  const auto range = std::ranges::upper_bound(absent, file, {}, &std::pair<int, int>::second);
  return range == absent.end() || file < range->first;
}

int FileLocations::source(int file, int writer, int rank, int attempt) const {
  if (attempt == 0 && has(rank, file)) return rank;
  if (leaders_.empty()) return kNone;
  std::vector<int> tried;
  if (has(rank, file)) tried.push_back(leaders_.at(rank));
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

}  // namespace shardkeep
