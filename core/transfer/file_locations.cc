// Finds the data files that a directory lacks, with as few requests as is safe.
#include "transfer/file_locations.h"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "directory/leaders.h"
#include "formats/format_table.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// For each data file, whether it can be opened.
std::vector<bool> find_by_opening(Store& store, const Manifest& manifest) {
  std::vector<std::uint8_t> is_there(manifest.files.size());
  for_each_request(store, is_there.size(), [&](std::size_t file) {
    is_there[file] = open_if_present(store, manifest.file_name(static_cast<int>(file))) ? 1 : 0;
  });
  return {is_there.begin(), is_there.end()};
}

/// For each data file, whether the listing of its directory has it. Nothing if no single listing
/// shows the files of this format.
std::optional<std::vector<bool>> find_listed(Store& store, const Manifest& manifest,
                                             std::optional<Names> data_names) {
  std::vector<bool> is_listed(manifest.files.size());
  if (manifest.format == Format::Native) {  // which alone has a data directory
    if (!data_names) data_names = store.list(data_directory(manifest.id));
    for (const std::string& name : std::move(data_names).value_or(Names{})) {
      const int number = data_file_number(name).value_or(kNone);
      if (number != kNone && number < std::ssize(is_listed)) is_listed[number] = true;
    }
  } else if (traits_of(manifest.format).has_files_beside_index) {
    const Names names = store.list("").value_or(Names{});
    const std::unordered_set<std::string_view> listed(names.begin(), names.end());
    for (std::size_t file = 0; file < is_listed.size(); ++file) {
      is_listed[file] = listed.contains(manifest.files[file].name);
    }
  } else {
    return std::nullopt;
  }
  return is_listed;
}

/// Whether this rank can open a few data files that are spread evenly from the first to the last.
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
  const auto is_listed = find_listed(store, manifest, std::move(data_names));
  const std::vector<bool> is_found = is_listed ? *is_listed : find_by_opening(store, manifest);
  FileRanges absent;
  int misses = 0;
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    if (is_found[file]) continue;
    // A listing can be stale, so a file that it lacks is opened to make sure. But a private
    // directory lacks nearly all files, and a listing that has been right many times is believed.
    const bool is_believed = !is_listed || misses >= limits::kUnlistedFilesTried;
    if (!is_believed && open_if_present(store, manifest.file_name(file))) continue;
    ++misses;
    if (absent.empty() || absent.back().second != file) absent.emplace_back(file, file);
    ++absent.back().second;
  }
  return absent;
}

FileLocations FileLocations::agree(Session& session, Store& store, const Manifest& manifest,
                                   const Leadership& leadership, std::optional<Names> data_names) {
  const bool is_leader = leadership.is_leader;
  const auto find_absent = [&] {
    return is_leader ? find_absent_files(store, manifest, std::move(data_names)) : FileRanges{};
  };
  std::optional<FileRanges> absent;
  // If each of many hosts listed the files of all, the work would be quadratic. So the directory
  // counts as shared if rank 0 has all files, and every other leader has a sample of them.
  if (!leadership.is_united && traits_of(manifest.format).has_unique_file_names &&
      manifest.copies == 1 && manifest.files.size() > limits::kListingPage) {
    if (session.rank() == 0) absent = find_absent();
    const bool lacks_some =
        absent ? !absent->empty() : is_leader && !has_sample_of_files(store, manifest);
    if (session.maximum(static_cast<int>(lacks_some)) == 0) return {};
  }
  using Table = std::pair<std::vector<int>, std::vector<FileRanges>>;
  auto table =
      session.gather(absent ? *absent : find_absent(), [&](auto all) -> std::optional<Table> {
        if (manifest.copies == 1 && std::ranges::all_of(all, &FileRanges::empty)) {
          return std::nullopt;
        }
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

bool FileLocations::is_lost(int file) const {
  return source(file, /*writer=*/0, /*rank=*/0) == kNone;
}

int FileLocations::source(int file, int writer, int rank, int attempt) const {
  if (attempt == 0 && has(rank, file)) return rank;
  if (leaders_.empty()) return kNone;
  std::vector<int> tried;  // the leaders of the hosts that earlier attempts have had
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
