#include "engine/availability.h"

#include <algorithm>
#include <unordered_set>

#include "format/file_names.h"

namespace shardkeep {

Availability::Availability(std::vector<int> leaders, std::vector<std::string> absent)
    : leaders_(std::move(leaders)),
      absent_(std::move(absent)),
      is_partial_(std::ranges::any_of(absent_, [](const auto& bits) { return !bits.empty(); })) {}

bool Availability::has(int rank, int file) const {
  const std::string& bits = absent_[leaders_[rank]];
  return bits.empty() || (bits[file / 8] & (1 << (file % 8))) == 0;
}

int Availability::source(int file, int writer, int rank) const {
  if (has(rank, file)) return rank;
  // Starting from the writer spreads the serving as evenly as the writing was spread.
  const auto ranks = static_cast<int>(leaders_.size());
  for (int step = 0; step < ranks; ++step) {
    if (has((writer + step) % ranks, file)) return (writer + step) % ranks;
  }
  return kNone;
}

std::string find_absent_files(Store& store, const Manifest& manifest) {
  std::unordered_set<std::string> listed;
  const auto add_listing = [&](const std::string& directory, const std::string& prefix) {
    for (const std::string& name : store.list(directory).value_or(std::vector<std::string>{})) {
      listed.insert(prefix + name);
    }
  };
  if (manifest.format == Format::StockDcp) add_listing("", "");
  if (manifest.format == Format::Own) {
    add_listing(data_directory(manifest.id), data_directory(manifest.id) + "/");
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

}  // namespace shardkeep
