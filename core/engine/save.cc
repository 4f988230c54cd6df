#include "engine/save.h"

#include <algorithm>
#include <set>

#include "engine/second_copy.h"
#include "engine/store_scope.h"
#include "engine/write_data.h"
#include "format/dcp_index.h"
#include "format/manifest_json.h"
#include "plan/proof.h"

namespace shardkeep {
namespace {

/// What a leader finds in the directory, and what rank 0 makes of all that.
struct Predecessors {
  std::string id;
  std::vector<std::string> stock_indexes;
  int copies = 1;

  static auto fields(auto& self) { return std::tie(self.id, self.stock_indexes, self.copies); }
};

Lanes lanes_for(const Store& store, int threads, std::int64_t upload_bytes) {
  const Store::Traits traits = store.traits();
  if (!traits.is_remote) return {std::min(threads, traits.files_per_host), limits::kFilesPerRank};
  // Uploads wait for the network, and not for a core.
  return {limits::kRanks,
          static_cast<int>(std::min(limits::kRemoteRequests / limits::kPartsAtOnce,
                                    upload_bytes / 3 / limits::kSmallestPartBytes))};
}

}  // namespace

Save::Save(Session& session, Store& store, const State& state, Stager* stager, SaveOptions options)
    : session_(&session),
      store_(&store),
      state_(&state),
      stager_(stager),
      options_(std::move(options)) {
  session.enter("planning");
  check_shards(state);
  // One wave is written while the next is staged.
  const std::int64_t wave_bytes = staging_bytes(options_.memory - upload_bytes() -
                                                (limits::kFilesPerRank * limits::kWriteBytes)) /
                                  2;
  const bool in_full = options_.compare_in_full;
  auto [outline, holdings] = describe(state);
  holdings.fingerprints = fingerprint_early(
      state, stager, {in_full, session.size() == 1, wave_bytes, options_.lenient && in_full},
      session.poll());
  Plan plan = plan_save(session, outline, holdings,
                        lanes_for(store, options_.threads, upload_bytes()), options_);
  manifest_ = std::move(plan.manifest);
  session.warn(plan.warnings);
  agenda_ = {
      *manifest_, state, stager, holdings.fingerprints, {session.rank(), in_full, wave_bytes}};
}

std::int64_t Save::upload_bytes() const {
  return store_->traits().is_remote ? options_.memory / 2 : 0;
}

void Save::take_snapshot(bool overlaps) {
  session_->enter("taking the snapshot");
  snapshot_.emplace(agenda_, *manifest_, *state_, *stager_, overlaps, session_->poll());
  state_ = nullptr;
  stager_ = nullptr;
}

void Save::finish_snapshot() {
  if (snapshot_) snapshot_->finish(session_->poll());
}

SaveResult Save::write_and_commit() {
  const StoreScope scope(*session_, *store_);
  try {
    open_directory();
    write();
    commit_.dcp_index = [&] {
      return dcp_index_.valid() ? dcp_index_.get()
                                : encode_dcp_index(*manifest_, place_items(*manifest_));
    };
    return {manifest_, commit(*session_, *store_, commit_)};
  } catch (const Error& error) {
    // A later save deletes the files of this one, finished or not.
    const std::string& id = commit_.manifest.id;
    if (error.cause() == Cause::NotFound && !id.empty()) require_no_successor(*store_, id);
    throw;
  }
}

void Save::open_directory() {
  session_->enter("opening the directory");
  if (store_->identity().empty()) store_->make_directory("");
  commit_.is_leader = session_->route(store_->identity(), [](const auto& all) {
    std::vector<int> leads = elect_leaders(all);
    for (int rank = 0; rank < std::ssize(leads); ++rank) leads[rank] = leads[rank] == rank ? 1 : 0;
    return leads;
  }) == 1;
  Predecessors own;
  if (commit_.is_leader) {
    store_->make_directory("");
    const Listing listing = list_checkpoint(*store_);
    own.id = listing.highest_id();
    for (const auto& [name, fingerprint] : DcpIndexes::read(*store_, listing).stock) {
      own.stock_indexes.push_back(fingerprint);
    }
    if (!own.stock_indexes.empty()) commit_.stock_data = listing.stock_data;
  }
  Predecessors all = session_->exchange(own, [&](const auto& found) {
    std::string highest;
    std::set<std::string> indexes;
    for (const Predecessors& one : found) {
      highest = std::max(highest, one.id);
      indexes.insert(one.stock_indexes.begin(), one.stock_indexes.end());
    }
    Clock& clock = session_->clock();
    return Predecessors{make_save_id(highest, clock.unix_time(), clock.random()),
                        {indexes.begin(), indexes.end()},
                        options_.copies};
  });
  commit_.manifest.id = manifest_->id = all.id;
  manifest_->replaces = std::move(all.stock_indexes);
  manifest_->copies = all.copies;
  manifest_->label = options_.label;
}

void Save::write() {
  const int rank = session_->rank();
  if (rank == 0) {
    dcp_index_ = std::async(std::launch::async, [this] {
                   placed_ = place_items(*manifest_);
                   return encode_dcp_index(*manifest_, placed_);
                 }).share();
  }
  const auto discard_on_failure = [&](std::vector<int> files) {
    std::ranges::copy(files_of(*manifest_, rank), std::back_inserter(files));
    session_->on_failure(
        [store = store_, id = manifest_->id, files] { discard_data(*store, id, files); });
  };
  session_->enter("writing data");
  discard_on_failure({});
  auto written = write_data(*session_, *store_, *manifest_, agenda_, stager_, upload_bytes());

  const bool makes_copies = manifest_->copies > 1;
  if (rank != 0 && !makes_copies) session_->allow_commit();
  auto [text, warnings] =
      session_->exchange(std::pair(std::move(written), agenda_.replicas), [&](auto all) {
        std::vector<std::string> found;
        std::string approved = approve(std::move(all), found);
        return std::pair(std::move(approved), std::move(found));
      });
  commit_.manifest.text = std::move(text);
  session_->warn(warnings);
  if (!makes_copies) return;
  if (!make_second_copies(*session_, *store_, decode_manifest(commit_.manifest.text), options_,
                          discard_on_failure)) {
    session_->warn(
        {"there is no second copy, as all ranks see the same directory; copies=2 is "
         "for directories that are private to each host"});
  }
  if (rank != 0) session_->allow_commit();
  session_->barrier();
}

std::string Save::approve(
    std::vector<std::pair<std::vector<WrittenFile>, std::vector<Replica>>> reports,
    std::vector<std::string>& warnings) {
  std::vector<WrittenFile> written;
  std::vector<std::vector<Replica>> replicas;
  for (auto& [files, some] : reports) {
    std::ranges::move(files, std::back_inserter(written));
    replicas.push_back(std::move(some));
  }
  if (const auto differing = find_differing(*manifest_, replicas); !differing.empty()) {
    const std::string finding = "replicas that should be equal differ in " + short_list(differing);
    if (!options_.lenient) {
      fail(finding, "; give each rank's its own key, or wrap it in shardkeep.PerRank");
    }
    warnings.push_back(finding + "; each piece is stored from one of them only");
  }
  dcp_index_.get();
  Manifest manifest = *manifest_;
  manifest.files = prove_whole(manifest, placed_, written);
  std::string text = encode_manifest(manifest);
  decode_manifest(text);  // never commit what a load would refuse
  return text;
}

}  // namespace shardkeep
