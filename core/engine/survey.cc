#include "engine/survey.h"

#include <algorithm>

#include "engine/directory.h"
#include "format/manifest_json.h"

namespace shardkeep {
namespace {

/// What one leader sees.
struct Sighting {
  std::string newest;     // the highest whole manifest
  std::string published;  // the save that .metadata names
  std::vector<std::string> stock_indexes;
  std::string instead;  // for the message, if there is no checkpoint

  static auto fields(auto& self) {
    return std::tie(self.newest, self.published, self.stock_indexes, self.instead);
  }
};

struct Choice {
  std::string id;
  int sender = kNone;
  std::vector<std::string> stock_indexes;

  static auto fields(auto& self) { return std::tie(self.id, self.sender, self.stock_indexes); }
};

std::string describe_contents(const Listing& listing) {
  if (!listing.exists) return "";
  if (!listing.highest_id().empty()) return "it holds only parts of a save that never finished";
  if (listing.others.empty()) return "the directory holds no checkpoint";
  return "the directory holds no checkpoint, only " + short_list(listing.others) +
         "; pass the very path that was saved to";
}

Sighting look(Store& store, std::string& manifest_text) {
  Sighting sighting;
  for (int attempt = 0; attempt < limits::kSurveyAttempts; ++attempt) {
    const Listing listing = list_checkpoint(store);
    StoredManifest newest = find_newest_manifest(store, listing).value_or(StoredManifest{});
    DcpIndexes indexes = DcpIndexes::read(store, listing);
    sighting = {newest.id, indexes.owner, std::move(indexes.stock), describe_contents(listing)};
    manifest_text = std::move(newest.text);
    // Anything else may be an overwrite that came between the listing and the reads.
    if (sighting.published <= sighting.newest &&
        (!newest.id.empty() || listing.manifest_ids.empty())) {
      break;
    }
  }
  return sighting;
}

Choice choose(const std::vector<Sighting>& sightings) {
  Choice choice;
  std::string published;
  std::string instead;
  for (int rank = 0; rank < std::ssize(sightings); ++rank) {
    const Sighting& sighting = sightings[rank];
    if (sighting.newest > choice.id) {
      choice.id = sighting.newest;
      choice.sender = rank;
    }
    published = std::max(published, sighting.published);
    if (instead.empty()) instead = sighting.instead;
    for (const std::string& index : sighting.stock_indexes) {
      if (std::ranges::count(choice.stock_indexes, index) == 0)
        choice.stock_indexes.push_back(index);
    }
  }
  if (published > choice.id) {
    fail_damaged(manifest_name(published),
                 ", the record of the last save, is damaged or missing; restore it from a copy");
  }
  if (choice.id.empty() && choice.stock_indexes.empty()) {
    fail(instead.empty() ? "there is no such directory; check the path" : instead);
  }
  return choice;
}

/// A bit for each file that this leader cannot open; empty if there is none.
std::string find_absent_files(Store& store, const Manifest& manifest) {
  const auto names = store.list(data_directory(manifest.id));
  std::vector<bool> listed(manifest.files.size());
  for (const std::string& name : names.value_or(Group::Keys{})) {
    const auto number = data_file_number(name);
    if (number && *number < std::ssize(listed)) listed[*number] = true;
  }
  std::string absent;
  for (int file = 0; file < std::ssize(listed); ++file) {
    // A listing can be stale, but an open of a never-used name cannot.
    if (listed[file] || open_if_present(store, data_file_name(manifest.id, file))) continue;
    absent.resize(ceil_div(std::ssize(listed), 8));
    absent[file / 8] = static_cast<char>(absent[file / 8] | (1 << (file % 8)));
  }
  return absent;
}

}  // namespace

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

Survey survey(Session& session, Store& store) {
  session.enter("finding the checkpoint");
  std::vector<int> leaders = session.exchange(store.identity(), elect_leaders);
  const bool is_leader = leaders[session.rank()] == session.rank();
  std::string text;
  const Choice choice = session.exchange(is_leader ? look(store, text) : Sighting{}, choose);
  if (choice.id.empty()) return {std::nullopt, true, {}};

  if (session.rank() != choice.sender) text.clear();
  Manifest manifest = decode_manifest(
      session.exchange(text, [&](auto all) { return std::move(all[choice.sender]); }));
  if (manifest.id != choice.id) {
    fail_damaged(manifest_name(choice.id), " was renamed; its name must be ",
                 manifest_name(manifest.id));
  }
  const bool has_stock = std::ranges::any_of(choice.stock_indexes, [&](const std::string& index) {
    return std::ranges::count(manifest.replaces, index) == 0;
  });
  auto absent = session.exchange(is_leader ? find_absent_files(store, manifest) : std::string(),
                                 [](auto all) { return all; });
  return {std::move(manifest), has_stock, {std::move(leaders), std::move(absent)}};
}

}  // namespace shardkeep
