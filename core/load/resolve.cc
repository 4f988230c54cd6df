#include "load/resolve.h"

#include <algorithm>
#include <map>

#include "base/advice.h"
#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/dcp/index_writer.h"
#include "formats/discover.h"
#include "formats/model_folder.h"
#include "formats/native/manifest_json.h"
#include "formats/native/whole_files.h"
#include "transfer/file_identity.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;
using StockIndexes = decltype(DcpIndexes::stock);

/// What one leader sees.
struct DirectoryScan {
  bool is_leader = false;
  std::string newest;     // the highest whole manifest
  std::string published;  // the save that .metadata names
  StockIndexes stock_indexes;
  Names foreign_files;  // other than those indexes
  std::string instead;  // for the message, if there is no checkpoint
  Names samples = {};   // of the foreign files, if there are other leaders to compare with
  ErrorCode cause = ErrorCode::NoCheckpoint;  // of that message
  bool is_run = false;
  std::string returned = {};    // an earlier save that has been copied back beside the newest
  std::string model_file = {};  // weights that lie beside the checkpoint
  /// Whether a stock index lies here again after the newest save had replaced it.
  bool has_returned_stock = false;

  static auto fields(auto& self) {
    return std::tie(self.is_leader, self.newest, self.published, self.stock_indexes,
                    self.foreign_files, self.instead, self.samples, self.cause, self.is_run,
                    self.returned, self.model_file, self.has_returned_stock);
  }
};

/// What a leader has read on the way, and keeps to itself.
struct Notes {
  /// That spares a round trip, but a large job can do without that listing.
  bool lists_data_early = false;
  std::string manifest_text = {};
  std::map<std::string, std::optional<Names>> data_names = {};  // by id
};

/// A file that describes a foreign checkpoint.
struct ForeignIndex {
  std::string name;
  std::string fingerprint;
  int finder = 0;
  bool is_everywhere = false;

  static auto fields(auto& self) {
    return std::tie(self.name, self.fingerprint, self.finder, self.is_everywhere);
  }
};

struct Choice {
  std::string id;
  int sender = kNone;
  std::vector<ForeignIndex> leads;
  bool is_everywhere = false;
  bool is_run = false;
  bool has_returned_stock = false;

  static auto fields(auto& self) {
    return std::tie(self.id, self.sender, self.leads, self.is_everywhere, self.is_run,
                    self.has_returned_stock);
  }
};

DirectoryScan scan_of(Discovery discovery) {
  return {.is_leader = true,
          .newest = "",
          .published = "",
          .stock_indexes = {},
          .foreign_files = std::move(discovery.files),
          .instead = std::move(discovery.instead),
          .cause = discovery.cause,
          .is_run = discovery.is_run};
}

/// A save that has cleaned up leaves neither stock's .metadata nor its data files.
bool has_returned_stock(const Listing& listing, const DirectoryScan& scan,
                        const std::string& text) {
  const auto is_main_index = [](const auto& index) { return index.first == kDcpIndexName; };
  return !listing.stock_data.empty() && std::ranges::any_of(scan.stock_indexes, is_main_index) &&
         !listing.is_under_way(scan.newest) && summarize_manifest(text).marks_cleanup;
}

/// Finds the newest commit. It lists the directory anew if an overwrite gets in the way.
DirectoryScan look_for_commit(Store& store, Listing& listing, Notes& notes) {
  DirectoryScan scan;
  for (int attempt = 1;; ++attempt, listing = list_checkpoint(store)) {
    StoredManifest newest;
    DcpIndexes indexes;
    const std::string likely = listing.manifest_ids.empty() ? "" : listing.manifest_ids.front();
    std::vector<std::function<void()>> requests{
        [&] { newest = find_newest_manifest(store, listing).value_or(StoredManifest{}); },
        [&] { indexes = DcpIndexes::read(store, listing); }};
    if (notes.lists_data_early && !likely.empty()) {
      requests.emplace_back([&] { notes.data_names[likely] = store.list(data_directory(likely)); });
    }
    for_each_request(store, requests.size(), [&](std::size_t i) { requests[i](); });
    if (indexes.owner > newest.id) {  // a mount may cache its listings too
      listing.manifest_ids = {indexes.owner};
      newest = find_newest_manifest(store, listing).value_or(std::move(newest));
    }
    scan = {true, newest.id, indexes.owner, std::move(indexes.stock), {}, ""};
    notes.manifest_text = std::move(newest.text);
    // An invalid manifest is passed over only if .metadata shows that the one before still stands.
    if (indexes.owner.empty() && !newest.id.empty() && likely > newest.id &&
        !is_half_written(store, listing, likely) && open_if_present(store, manifest_name(likely))) {
      scan.published = likely;
    }
    // Anything else may be an overwrite that came between the listing and the reads.
    const bool is_settled =
        scan.published <= scan.newest && (!newest.id.empty() || listing.manifest_ids.empty());
    if (is_settled || attempt == limits::kAttemptsInRace) return scan;
  }
}

DirectoryScan look_in_directory(Store& store, Listing listing, Notes& notes) {
  DirectoryScan scan = look_for_commit(store, listing, notes);
  if (!scan.newest.empty()) {
    scan.has_returned_stock = has_returned_stock(listing, scan, notes.manifest_text);
  }
  if (!scan.newest.empty() && listing.manifest_ids.size() > 1) {
    scan.returned =
        find_returned_save(store, listing, {scan.newest, notes.manifest_text}, scan.published);
  }
  if (!scan.newest.empty() || !scan.published.empty() || !scan.stock_indexes.empty()) {
    scan.model_file = standard_model_file(listing.others);
    return scan;
  }
  // An index that does not look like one is read all the same, to tell what is wrong with it.
  if (!listing.dcp_indexes.empty()) return scan_of({listing.dcp_indexes, ""});
  return scan_of(discover_in_directory(store, listing));
}

DirectoryScan look(Store& store, Prefer prefer, Notes& notes) {
  Listing listing;
  try {
    listing = list_checkpoint(store);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotADirectory) throw;
    return scan_of(discover_at_file(store));
  }
  if (prefer == Prefer::Safetensors) return scan_of(discover_all_safetensors(listing));
  return look_in_directory(store, std::move(listing), notes);
}

/// Hosts may each have some files of a set. But only DCP's shards have no name for the set.
void require_one_set(const std::vector<DirectoryScan>& scans) {
  int first = kNone;
  for (int rank = 0; rank < std::ssize(scans); ++rank) {
    const Names& files = scans[rank].foreign_files;
    if (files.empty() || files.front().starts_with("shard-")) continue;
    if (first == kNone) first = rank;
    if (files != scans[first].foreign_files) fail_for_twins("set of files", first, rank);
  }
}

/// In the order of their names, and of their ranks for __N.metadata.
std::vector<ForeignIndex> gather_leads(const std::vector<DirectoryScan>& scans, bool has_manifest) {
  const auto leaders = std::ranges::count_if(scans, &DirectoryScan::is_leader);
  const bool has_stock = std::ranges::any_of(
      scans, [](const DirectoryScan& scan) { return !scan.stock_indexes.empty(); });
  std::map<std::tuple<int, std::string, std::string>, std::vector<int>> finders;
  for (int rank = 0; rank < std::ssize(scans); ++rank) {
    const auto add = [&](const std::string& name, const std::string& fingerprint) {
      finders[{dcp_index_rank(name).value_or(kNone), name, fingerprint}].push_back(rank);
    };
    for (const auto& [name, fingerprint] : scans[rank].stock_indexes) add(name, fingerprint);
    if (has_manifest || has_stock) continue;
    for (std::size_t i = 0; i < scans[rank].foreign_files.size(); ++i) {
      add(scans[rank].foreign_files[i], leaders > 1 ? scans[rank].samples.at(i) : "");
    }
  }
  if (!has_manifest && !has_stock) require_one_set(scans);
  std::vector<ForeignIndex> leads;
  leads.reserve(finders.size());
  for (const auto& [file, ranks] : finders) {
    const auto& [number, name, fingerprint] = file;
    // A file that one host only names, and another has.
    if (!leads.empty() && leads.back().name == name && leads.back().fingerprint.empty())
      leads.pop_back();
    leads.push_back({name, fingerprint, ranks.front(), std::ssize(ranks) == leaders});
  }
  return leads;
}

/// Throws if a directory has something else that a user may have meant by its path.
void require_one_candidate(const DirectoryScan& scan, const std::string& id, Prefer prefer) {
  if (!scan.returned.empty() && scan.newest == id) {
    fail_damaged("it holds two whole checkpoints, as after a backup was copied over one: ",
                 manifest_name(scan.returned), " is the earlier, and ", manifest_name(id),
                 " the later. Move .metadata and the manifest that you do not want out of the ",
                 "directory; `shardkeep repair` then writes .metadata again");
  }
  if (scan.model_file.empty() || prefer != Prefer::Neither) return;
  fail("the folder holds both ", scan.model_file, " and a checkpoint of ",
       id.empty() ? "stock DCP" : "shardkeep",
       advice(id.empty() ? Advice::PreferStock : Advice::PreferNative));
}

Choice choose(const std::vector<DirectoryScan>& scans, const Store& store, Prefer prefer,
              bool may_be_run) {
  Choice choice;
  std::string published;
  const DirectoryScan* without = nullptr;  // the first that tells why it has no checkpoint
  for (int rank = 0; rank < std::ssize(scans); ++rank) {
    const DirectoryScan& scan = scans[rank];
    if (scan.newest > choice.id) {
      choice.id = scan.newest;
      choice.sender = rank;
    }
    published = std::max(published, scan.published);
    if (without == nullptr && !scan.instead.empty()) without = &scan;
  }
  if (published > choice.id) {
    fail_damaged(manifest_name(published),
                 ", the record of the last save, is damaged or missing; restore it from a copy");
  }
  choice.is_everywhere = std::ranges::all_of(scans, [&](const DirectoryScan& scan) {
    return !scan.is_leader || scan.newest == choice.id;
  });
  choice.leads = gather_leads(scans, !choice.id.empty());
  choice.has_returned_stock = std::ranges::any_of(scans, &DirectoryScan::has_returned_stock);
  for (const DirectoryScan& scan : scans) require_one_candidate(scan, choice.id, prefer);
  if (!choice.id.empty() || !choice.leads.empty()) return choice;
  choice.is_run = may_be_run && std::ranges::any_of(scans, &DirectoryScan::is_run);
  if (choice.is_run) return choice;
  if (without != nullptr) throw Error(without->instead, without->cause);
  throw Error("there is no such directory or file; check the path" + store.traits().why_invisible,
              ErrorCode::NoCheckpoint);
}

Manifest share_manifest(Session& session, Store& store, const Choice& choice, std::string text) {
  const bool is_too_large = std::ssize(text) * session.size() > limits::kBroadcastBytes;
  const bool sends = session.rank() == choice.sender && !(choice.is_everywhere && is_too_large);
  std::string sent =
      session.gather(sends ? text : "", [&](auto all) { return std::move(all[choice.sender]); });
  if (!sent.empty()) text = std::move(sent);
  if (text.empty()) {
    auto stored = read_manifest_file(store, choice.id);
    if (!stored) fail_for_change(store.path_of(manifest_name(choice.id)));
    text = std::move(*stored);
  }
  Manifest manifest = decode_manifest(text);
  if (manifest.id != choice.id) {
    fail_damaged(manifest_name(choice.id), " was renamed; its name must be ",
                 manifest_name(manifest.id));
  }
  return manifest;
}

/// A header can be large, so it travels between ranks only if some cannot read it themselves.
Manifest read_leads(Session& session, Store& store, std::vector<ForeignIndex> leads) {
  const auto twin = std::ranges::adjacent_find(leads, {}, &ForeignIndex::name);
  if (twin != leads.end()) fail_for_twins(twin->name, twin->finder, (twin + 1)->finder);
  if (leads.at(0).name == kDcpIndexName) leads.resize(1);  // as for stock DCP, it wins
  std::vector<TypedHeader> found;
  for (const ForeignIndex& lead : leads) {
    if (!lead.is_everywhere && lead.finder == session.rank()) {
      found.push_back(read_header(store, lead.name));
    }
  }
  std::map<std::string, TypedHeader> sent;
  if (!std::ranges::all_of(leads, &ForeignIndex::is_everywhere)) {
    for (auto& some : session.gather(found, [](auto all) { return all; })) {
      for (TypedHeader& header : some) sent[std::string(header.second.file)] = std::move(header);
    }
  }
  std::vector<TypedHeader> headers(leads.size());
  for_each_request(store, leads.size(), [&](std::size_t i) {
    PollScope::poll();
    const ForeignIndex& lead = leads[i];
    headers[i] = lead.is_everywhere ? read_header(store, lead.name) : std::move(sent.at(lead.name));
  });
  return read_foreign(std::move(headers), session.rank());
}

}  // namespace

ResolvedCheckpoint resolve_checkpoint(Session& session, Store& store, Prefer prefer,
                                      bool may_be_run) {
  const StoreScope scope(session, store);
  session.enter("finding the checkpoint");
  const Leadership leadership = Leadership::elect(session, store);
  const bool is_leader = leadership.is_leader;
  Notes notes{.lists_data_early = store.traits().is_remote &&
                                  (leadership.is_united ||
                                   std::cmp_less_equal(session.size(), limits::kListingPage /
                                                                           limits::kFilesPerRank))};
  DirectoryScan scan = is_leader ? look(store, prefer, notes) : DirectoryScan{};
  if (!leadership.is_united) {
    scan.samples.resize(scan.foreign_files.size());
    for_each_request(store, scan.samples.size(), [&](std::size_t i) {
      scan.samples[i] = sample_file(store, scan.foreign_files[i]);
    });
  }
  Choice choice =
      session.gather(scan, [&](const auto& all) { return choose(all, store, prefer, may_be_run); });

  if (choice.is_run && !may_be_run) fail("another rank takes the path for the root of a run");
  ResolvedCheckpoint found;
  found.is_run = choice.is_run;
  if (found.is_run) return found;
  if (!choice.id.empty()) {
    found.manifest = share_manifest(session, store, choice, std::move(notes.manifest_text));
    std::erase_if(choice.leads, [&](const ForeignIndex& lead) {
      const bool has_returned = choice.has_returned_stock && lead.name == kDcpIndexName;
      return !has_returned && is_replaced_index(found.manifest, lead.fingerprint);
    });
    found.has_second_checkpoint = !choice.leads.empty();
  }
  if (found.has_second_checkpoint && (prefer == Prefer::Neither || prefer == Prefer::Checkpoint)) {
    fail("stock DCP saved to this directory after shardkeep did, so it holds two checkpoints",
         advice(Advice::PreferEither));
  }
  if (choice.id.empty() || (found.has_second_checkpoint && prefer == Prefer::Stock)) {
    found.manifest = read_leads(session, store, std::move(choice.leads));
  }
  found.locations = FileLocations::agree(session, store, found.manifest, leadership,
                                         std::move(notes.data_names[found.manifest.id]));
  if (found.manifest.format != Format::Native && !leadership.is_united) {
    require_same_files(session, store, found.manifest, found.locations, is_leader);
  }
  return found;
}

}  // namespace shardkeep
