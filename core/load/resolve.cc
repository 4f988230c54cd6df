// Each leader scans its directory, and rank 0 decides from all scans. Then every rank gets the
// manifest, and the leaders look for the data files.
#include "load/resolve.h"

#include <algorithm>
#include <map>

#include "base/advice.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "directory/store_scope.h"
#include "formats/dcp/index_writer.h"
#include "formats/discover.h"
#include "formats/format_table.h"
#include "formats/megatron/common_state.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"
#include "load/directory_scan.h"
#include "transfer/file_identity.h"

namespace shardkeep {
namespace {

/// A file that describes a foreign checkpoint, or a part of one.
struct ForeignIndex {
  std::string name;
  /// Tells apart different files of this name. Empty if there was nothing to compare.
  std::string fingerprint;
  /// The lowest leader that has the file.
  int finder = 0;
  /// Whether every leader has it.
  bool is_everywhere = false;

  static auto fields(auto& self) {
    return std::tie(self.name, self.fingerprint, self.finder, self.is_everywhere);
  }
};

/// What rank 0 concludes from the scans of all leaders.
struct JoinedScans {
  /// The newest save of shardkeep's, or empty if there is none.
  std::string id;
  /// The lowest leader that has the manifest of that save.
  int sender = kNone;
  std::vector<ForeignIndex> foreign_indexes;
  /// Whether every leader has that manifest.
  bool is_everywhere = false;
  // As in DirectoryScan, if true of any leader:
  bool is_run = false;
  bool has_returned_stock = false;
  std::optional<Format> format;

  static auto fields(auto& self) {
    return std::tie(self.id, self.sender, self.foreign_indexes, self.is_everywhere, self.is_run,
                    self.has_returned_stock, self.format);
  }
};

/// This rank's scan, which is empty unless it is a leader.
DirectoryScan scan_as_leader(const Session& session, Store& store, const Leadership& leadership,
                             Prefer prefer, ScanCache& cache) {
  if (!leadership.is_leader) return {};
  // FileLocations::agree() has every leader list the data files only while they fit in one page.
  const bool needs_listing =
      leadership.is_united ||
      std::cmp_less_equal(session.size(), limits::kListingPage / limits::kFilesPerRank);
  DirectoryScan scan = scan_path(store,
                                 {.wants_safetensors = prefer == Prefer::Safetensors,
                                  .lists_data_early = store.traits().is_remote && needs_listing},
                                 cache);
  if (leadership.is_united) return scan;
  scan.samples.resize(scan.foreign_files.size());
  for_each_request(store, scan.samples.size(), [&](std::size_t i) {
    scan.samples[i] = sample_file(store, scan.foreign_files[i]);
  });
  return scan;
}

/// Throws unless all leaders name the same foreign files. A leader names a whole set even if it has
/// only some of the files. The exceptions are DCP's safetensors shards, whose names tell of no
/// set, and formats whose directories tell what they are: their readers find what is missing.
void require_one_set(const std::vector<DirectoryScan>& scans) {
  int first = kNone;
  for (int rank = 0; rank < std::ssize(scans); ++rank) {
    const std::vector<std::string>& files = scans[rank].foreign_files;
    if (files.empty() || files.front().starts_with("shard-")) continue;
    if (first == kNone) first = rank;
    const bool may_differ = scans[rank].format && scans[rank].format == scans[first].format;
    if (!may_differ && files != scans[first].foreign_files)
      fail_for_different_files("set of files", first, rank);
  }
}

/// The foreign indexes of all leaders, in the order of their names, or of their ranks for
/// __N.metadata. Other formats count only where there is neither a manifest nor a stock index.
std::vector<ForeignIndex> join_foreign_indexes(const std::vector<DirectoryScan>& scans,
                                               bool has_manifest) {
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
  std::vector<ForeignIndex> indexes;
  indexes.reserve(finders.size());
  for (const auto& [file, ranks] : finders) {
    const auto& [number, name, fingerprint] = file;
    // A host that names a file but lacks it has an empty sample, and gives way to one that has it.
    if (!indexes.empty() && indexes.back().name == name && indexes.back().fingerprint.empty()) {
      indexes.pop_back();
    }
    indexes.push_back({.name = name,
                       .fingerprint = fingerprint,
                       .finder = ranks.front(),
                       .is_everywhere = std::ssize(ranks) == leaders});
  }
  return indexes;
}

/// Throws if a directory holds something besides the save `id` that its path could stand for.
void require_one_candidate(const DirectoryScan& scan, const std::string& id, Prefer prefer) {
  if (!scan.returned_id.empty() && scan.newest_id == id) {
    fail(ErrorCode::Damaged,
         "it holds two whole checkpoints, as after a backup was copied over one: ",
         manifest_name(scan.returned_id), " is the earlier, and ", manifest_name(id),
         " the later. Move .metadata and the manifest that you do not want out of the ",
         "directory; `shardkeep repair` then writes .metadata again");
  }
  if (scan.model_file.empty() || prefer != Prefer::Neither) return;
  fail(ErrorCode::Conflict, "the folder holds both ", scan.model_file, " and a checkpoint of ",
       id.empty() ? "stock DCP" : "shardkeep",
       advice(id.empty() ? Advice::PreferStock : Advice::PreferNative));
}

/// Rank 0's decision. Throws if the scans show nothing to load, or a last save that is lost.
JoinedScans join_scans(const std::vector<DirectoryScan>& scans, const Store& store, Prefer prefer,
                       bool may_be_run) {
  JoinedScans joined;
  std::string published_id;
  const DirectoryScan* with_error = nullptr;  // the first that tells why it has no checkpoint
  for (int rank = 0; rank < std::ssize(scans); ++rank) {
    const DirectoryScan& scan = scans[rank];
    if (scan.newest_id > joined.id) {
      joined.id = scan.newest_id;
      joined.sender = rank;
    }
    published_id = std::max(published_id, scan.published_id);
    joined.format = std::max(joined.format, scan.format);
    if (with_error == nullptr && !scan.error_message.empty()) with_error = &scan;
  }
  if (published_id > joined.id) {
    const std::string name = manifest_name(published_id);
    fail({.code = ErrorCode::Damaged, .path = store.path_of(name)}, name,
         ", the record of the last save, is damaged or missing; restore it from a copy");
  }
  joined.is_everywhere = std::ranges::all_of(scans, [&](const DirectoryScan& scan) {
    return !scan.is_leader || scan.newest_id == joined.id;
  });
  joined.foreign_indexes = join_foreign_indexes(scans, /*has_manifest=*/!joined.id.empty());
  joined.has_returned_stock = std::ranges::any_of(scans, &DirectoryScan::has_returned_stock);
  for (const DirectoryScan& scan : scans) require_one_candidate(scan, joined.id, prefer);
  if (!joined.id.empty() || !joined.foreign_indexes.empty()) return joined;
  joined.is_run = may_be_run && std::ranges::any_of(scans, &DirectoryScan::is_run);
  if (joined.is_run) return joined;
  if (with_error != nullptr) fail(with_error->error_code, with_error->error_message);
  fail(ErrorCode::NoCheckpoint, "there is no such directory or file; check the path",
       store.traits().why_invisible);
}

/// Collective. Gives every rank the newest save's manifest. `text` is the one that this rank has
/// read, if any. One leader broadcasts it, unless that would burden rank 0's store and every rank
/// can read the file itself.
Manifest share_manifest(Session& session, Store& store, const JoinedScans& joined,
                        std::string text) {
  const std::string name = manifest_name(joined.id);
  const bool is_too_large = std::ssize(text) * session.size() > limits::kBroadcastBytes;
  const bool sends = session.rank() == joined.sender && !(joined.is_everywhere && is_too_large);
  std::string sent =
      session.gather(sends ? text : "", [&](auto all) { return std::move(all[joined.sender]); });
  if (!sent.empty()) text = std::move(sent);
  if (text.empty()) {
    auto stored = read_manifest_file(store, joined.id);
    if (!stored) fail_for_change(store.path_of(name));
    text = std::move(*stored);
  }
  Manifest manifest = decode_manifest(text);
  if (manifest.id != joined.id) {
    fail({.code = ErrorCode::Damaged, .path = store.path_of(name)}, name,
         " was renamed; its name must be ", manifest_name(manifest.id));
  }
  return manifest;
}

/// Collective. Builds a manifest from the headers of these files. A header can be large, so it
/// travels between ranks only if some cannot read it themselves.
Manifest read_foreign_indexes(Session& session, Store& store, std::vector<ForeignIndex> indexes,
                              std::optional<Format> format) {
  if (format == Format::Megatron) {
    const int finder = indexes.at(0).finder;
    Manifest stock = read_foreign_indexes(session, store, std::move(indexes), std::nullopt);
    const std::string header =
        session.maximum(session.rank() == finder ? read_common_state(store, stock) : "");
    return with_common_state(std::move(stock), header);
  }
  if (is_dcp_index_name(indexes.at(0).name)) format.reset();  // it is of another host's directory
  const auto clash = std::ranges::adjacent_find(indexes, {}, &ForeignIndex::name);
  if (clash != indexes.end()) {
    fail_for_different_files(clash->name, clash->finder, (clash + 1)->finder);
  }
  // As in stock DCP, .metadata takes precedence over the indexes of single ranks.
  if (indexes.at(0).name == kDcpIndexName) indexes.resize(1);
  std::vector<TypedHeader> to_send;
  for (const ForeignIndex& index : indexes) {
    if (!index.is_everywhere && index.finder == session.rank()) {
      to_send.push_back(read_header(store, index.name, format));
    }
  }
  std::map<std::string, TypedHeader> sent;
  if (!std::ranges::all_of(indexes, &ForeignIndex::is_everywhere)) {
    for (auto& some : session.all_gather(to_send)) {
      for (TypedHeader& header : some) sent[std::string(header.second.file)] = std::move(header);
    }
  }
  std::vector<TypedHeader> headers(indexes.size());
  for_each_request(store, indexes.size(), [&](std::size_t i) {
    PollScope::poll();
    const std::string& name = indexes[i].name;
    headers[i] =
        indexes[i].is_everywhere ? read_header(store, name, format) : std::move(sent.at(name));
  });
  return read_foreign(std::move(headers), session.rank());
}

}  // namespace

ResolvedCheckpoint resolve_checkpoint(Session& session, Store& store, Prefer prefer,
                                      bool may_be_run) {
  const StoreScope scope(session, store);
  session.enter("finding the checkpoint");
  const Leadership leadership = Leadership::elect(session, store);
  ScanCache cache;
  JoinedScans joined =
      session.gather(scan_as_leader(session, store, leadership, prefer, cache),
                     [&](const auto& all) { return join_scans(all, store, prefer, may_be_run); });

  if (joined.is_run && !may_be_run) {
    fail(ErrorCode::Mismatch, "another rank takes the path for the root of a run");
  }
  ResolvedCheckpoint found;
  found.is_run = joined.is_run;
  if (found.is_run) return found;
  if (!joined.id.empty()) {
    found.manifest = share_manifest(session, store, joined, std::move(cache.manifest_text));
    // A stock index that the save has replaced is a leftover, and no second checkpoint.
    std::erase_if(joined.foreign_indexes, [&](const ForeignIndex& index) {
      const bool has_returned = joined.has_returned_stock && index.name == kDcpIndexName;
      return !has_returned && is_replaced_index(found.manifest, index.fingerprint);
    });
    found.has_second_checkpoint = !joined.foreign_indexes.empty();
  }
  if (found.has_second_checkpoint && (prefer == Prefer::Neither || prefer == Prefer::Checkpoint)) {
    fail(ErrorCode::Conflict,
         "stock DCP saved to this directory after shardkeep did, so it holds two checkpoints",
         advice(Advice::PreferEither));
  }
  if (joined.id.empty() || (found.has_second_checkpoint && prefer == Prefer::Stock)) {
    found.manifest =
        read_foreign_indexes(session, store, std::move(joined.foreign_indexes), joined.format);
  }
  found.locations = FileLocations::agree(session, store, found.manifest, leadership,
                                         std::move(cache.data_names[found.manifest.id]));
  if (!traits_of(found.manifest.format).has_unique_file_names && !leadership.is_united) {
    require_same_files(session, store, found.manifest, found.locations, leadership.is_leader);
  }
  return found;
}

}  // namespace shardkeep
