// Looks for a commit of shardkeep's first, then for stock DCP's index, and then for other formats.
#include "load/directory_scan.h"

#include <algorithm>

#include "formats/dcp/index_writer.h"
#include "formats/discover.h"
#include "formats/megatron/common_state.h"
#include "formats/model_folder.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"

namespace shardkeep {
namespace {

DirectoryScan scan_of(Discovery discovery) {
  return {.is_leader = true,
          .foreign_files = std::move(discovery.files),
          .error_message = std::move(discovery.why_none),
          .error_code = discovery.code,
          .is_run = discovery.is_run,
          .format = discovery.format};
}

/// Whether stock DCP's checkpoint has come back after the newest save. That save, once it had
/// cleaned up, left neither stock's .metadata nor its data files.
bool has_returned_stock(const Listing& listing, const DirectoryScan& scan,
                        const std::string& manifest_text) {
  const auto is_main_index = [](const auto& index) { return index.first == kDcpIndexName; };
  return !listing.stock_data.empty() && std::ranges::any_of(scan.stock_indexes, is_main_index) &&
         !listing.has_cleanup_marker(scan.newest_id) &&
         summarize_manifest(manifest_text).marks_cleanup;
}

/// Finds the newest commit and the DCP indexes. If an overwrite gets in the way, it lists the
/// directory anew and updates `listing`.
DirectoryScan scan_for_commit(Store& store, Listing& listing, bool lists_data_early,
                              ScanCache& cache) {
  for (int attempt = 1;; ++attempt, listing = list_checkpoint(store)) {
    StoredManifest newest;
    DcpIndexes indexes;
    const std::string highest = listing.manifest_ids.empty() ? "" : listing.manifest_ids.front();
    std::vector<std::function<void()>> requests{
        [&] { newest = find_newest_manifest(store, listing).value_or(StoredManifest{}); },
        [&] { indexes = DcpIndexes::read(store, listing); }};
    if (lists_data_early && !highest.empty()) {
      requests.emplace_back(
          [&] { cache.data_names[highest] = store.list(data_directory(highest)); });
    }
    for_each_request(store, requests.size(), [&](std::size_t i) { requests[i](); });
    if (indexes.save_id > newest.id) {  // a mount's cached listing may lack that save's manifest
      listing.manifest_ids = {indexes.save_id};
      newest = find_newest_manifest(store, listing).value_or(std::move(newest));
    }
    DirectoryScan scan{.is_leader = true,
                       .newest_id = newest.id,
                       .published_id = indexes.save_id,
                       .stock_indexes = std::move(indexes.stock)};
    cache.manifest_text = std::move(newest.text);
    // An invalid manifest is passed over only if .metadata shows that the one before still stands.
    if (indexes.save_id.empty() && !newest.id.empty() && highest > newest.id &&
        !is_half_written(store, listing, highest) &&
        open_if_present(store, manifest_name(highest))) {
      scan.published_id = highest;
    }
    // An inconsistent view may come from an overwrite between the listing and the reads.
    const bool is_consistent =
        scan.published_id <= scan.newest_id && (!newest.id.empty() || listing.manifest_ids.empty());
    if (is_consistent || attempt == limits::kAttemptsInRace) return scan;
  }
}

}  // namespace

DirectoryScan scan_path(Store& store, const ScanOptions& options, ScanCache& cache) {
  Listing listing;
  try {
    listing = list_checkpoint(store);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotADirectory) throw;
    return scan_of(discover_at_file(store));
  }
  if (options.wants_safetensors) return scan_of(discover_all_safetensors(listing));

  DirectoryScan scan = scan_for_commit(store, listing, options.lists_data_early, cache);
  if (!scan.newest_id.empty()) {
    scan.has_returned_stock = has_returned_stock(listing, scan, cache.manifest_text);
  }
  if (!scan.newest_id.empty() && listing.manifest_ids.size() > 1) {
    scan.returned_id = find_copied_back_save(
        store, listing, {.id = scan.newest_id, .text = cache.manifest_text}, scan.published_id);
  }
  if (!scan.newest_id.empty() || !scan.published_id.empty() || !scan.stock_indexes.empty()) {
    scan.model_file = standard_model_file(listing.others);
    if (!scan.stock_indexes.empty() && read_megatron_backend(store, listing) == kTorchDistBackend)
      scan.format = Format::Megatron;
    return scan;
  }
  // An index that does not look like one is read all the same, to tell what is wrong with it.
  if (!listing.dcp_indexes.empty()) {
    return {.is_leader = true, .foreign_files = listing.dcp_indexes};
  }
  return scan_of(discover_in_directory(store, listing));
}

}  // namespace shardkeep
