#include "engine/save.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/crc32.h"
#include "engine/commit.h"
#include "engine/directory.h"
#include "engine/store_scope.h"
#include "engine/write_data.h"
#include "format/dcp_index.h"
#include "format/dcp_names.h"
#include "format/manifest_json.h"
#include "plan/balance.h"
#include "plan/proof.h"

namespace shardkeep {
namespace {

struct Introduction {
  std::string directory;
  std::string outline_digest;
  /// How many files its host, and the rank itself, had best write at once.
  int files_per_host = 1;
  int files = 1;

  static auto fields(auto& self) {
    return std::tie(self.directory, self.outline_digest, self.files_per_host, self.files);
  }
};

struct Roles {
  bool is_leader = false;
  bool sends_outline = false;

  static auto fields(auto& self) { return std::tie(self.is_leader, self.sends_outline); }
};

struct Contribution {
  std::string outline;
  Holdings holdings;
  // From leaders:
  std::string highest_id;
  std::vector<std::string> stock_indexes;

  static auto fields(auto& self) {
    return std::tie(self.outline, self.holdings, self.highest_id, self.stock_indexes);
  }
};

/// The manifest, and the warnings of the step that made it.
struct Decision {
  std::string manifest;
  std::vector<std::string> warnings;

  static auto fields(auto& self) { return std::tie(self.manifest, self.warnings); }
};

/// Rank 0's part: it plans the save and proves it whole.
class Coordinator {
 public:
  Coordinator(Clock& clock, const SaveOptions& options) : clock_(&clock), options_(&options) {}

  std::vector<Roles> assign_roles(const std::vector<Introduction>& introductions) {
    std::vector<std::string> directories;
    directories.reserve(introductions.size());
    for (const Introduction& one : introductions) directories.push_back(one.directory);
    leaders_ = elect_leaders(directories);
    std::map<int, int> ranks_on_host;
    for (const int leader : leaders_) ++ranks_on_host[leader];

    std::vector<Roles> roles;
    std::map<std::string, int> outlines;
    for (int rank = 0; rank < std::ssize(introductions); ++rank) {
      const Introduction& one = introductions[rank];
      const auto [entry, is_new] = outlines.try_emplace(one.outline_digest, outlines.size());
      census_.outline_of.push_back(entry->second);
      roles.push_back({leaders_[rank] == rank, is_new});
      max_lanes_ = std::clamp(
          std::min(one.files, one.files_per_host / ranks_on_host[leaders_[rank]]), 1, max_lanes_);
    }
    return roles;
  }

  Decision plan(std::vector<Contribution> contributions, Manifest& manifest) {
    std::string highest_id;
    std::set<std::string> replaces;
    for (Contribution& one : contributions) {
      if (!one.outline.empty()) census_.outlines.push_back(wire::decode<Outline>(one.outline));
      census_.holdings.push_back(std::move(one.holdings));
      highest_id = std::max(highest_id, one.highest_id);
      replaces.insert(one.stock_indexes.begin(), one.stock_indexes.end());
    }
    Merged merged = merge_states(
        census_, {options_->piece_bytes, options_->lenient, options_->is_deduplicated});
    manifest = std::move(merged.manifest);
    manifest.id = make_save_id(highest_id, clock_->unix_time(), clock_->random());
    manifest.block_bytes = options_->block_bytes;
    manifest.replaces.assign(replaces.begin(), replaces.end());
    assign_dcp_names(manifest);
    assign_writers(manifest, leaders_, {max_lanes_, options_->bytes_per_lane});

    Decision decision{manifest.world_size > 1 ? encode_manifest(manifest) : "", {}};
    if (!merged.differing.empty()) {
      decision.warnings.push_back(
          concat("ranks hold different values under ", short_list(merged.differing),
                 "; each rank's is stored, and goes back to it at the same world size. Wrap such "
                 "state in shardkeep.PerRank to say that this is meant"));
    }
    return decision;
  }

  /// Starts on .metadata, which needs only the plan, while the data is written.
  void prepare_index(const std::shared_ptr<const Manifest>& manifest) {
    index_ = std::async(std::launch::async, [this, manifest] {
               placed_ = place_items(*manifest);
               return encode_dcp_index(*manifest, placed_);
             }).share();
  }

  [[nodiscard]] const std::string& dcp_index() const { return index_.get(); }

  Decision approve(std::vector<WriteReport> reports, Manifest manifest) {
    std::vector<WrittenFile> written;
    std::vector<std::vector<Replica>> replicas;
    for (WriteReport& report : reports) {
      std::ranges::move(report.files, std::back_inserter(written));
      replicas.push_back(std::move(report.replicas));
    }
    Decision decision;
    if (const auto differing = find_differing(manifest, replicas); !differing.empty()) {
      const std::string finding =
          "replicas that should be equal differ in " + short_list(differing);
      if (!options_->lenient) {
        fail(finding, "; give each rank's its own key, or wrap it in shardkeep.PerRank");
      }
      decision.warnings.push_back(finding + "; each piece is stored from one of them only");
    }
    index_.get();
    manifest.files = prove_whole(manifest, placed_, written);
    decision.manifest = encode_manifest(manifest);
    decode_manifest(decision.manifest);  // never commit what a load would refuse
    return decision;
  }

 private:
  Clock* clock_;
  const SaveOptions* options_;
  Census census_;
  std::vector<int> leaders_;
  int max_lanes_ = limits::kFilesPerRank;
  std::vector<std::vector<Item>> placed_;
  std::shared_future<std::string> index_;  // last, so that its thread ends before the rest goes
};

std::string digest_of(const std::string& bytes) {
  return concat(bytes.size(), "/", crc32(bytes_of(bytes)), "/", std::hash<std::string>{}(bytes));
}

Introduction introduce(Store& store, const std::string& outline, const SaveOptions& options,
                       std::int64_t upload_bytes) {
  if (store.identity().empty()) store.make_directory("");
  Introduction introduction{store.identity(), digest_of(outline),
                            std::min(options.threads, store.traits().files_per_host),
                            limits::kFilesPerRank};
  if (store.traits().is_remote) {  // uploads wait for the network, and not for a core
    introduction.files_per_host = limits::kRanks;
    introduction.files = static_cast<int>(std::min(limits::kRemoteRequests / limits::kPartsAtOnce,
                                                   upload_bytes / 3 / limits::kSmallestPartBytes));
  }
  return introduction;
}

SaveResult write_and_commit(Session& session, Store& store, const State& state, Stager* stager,
                            const SaveOptions& options, std::string& id) {
  const int rank = session.rank();
  const std::int64_t upload_bytes =
      store.traits().is_remote ? options.memory - (options.memory / 2) : 0;
  // One wave is written while the next is staged.
  const std::int64_t wave_bytes =
      staging_bytes(options.memory - upload_bytes - (limits::kFilesPerRank * limits::kWriteBytes)) /
      2;
  Coordinator coordinator(session.clock(), options);
  Commit publication;

  session.enter("planning");
  check_shards(state);
  auto [outline, holdings] = describe(state);
  holdings.fingerprints =
      fingerprint_early(state, stager,
                        {options.compare_in_full, session.size() == 1, wave_bytes,
                         options.lenient && options.compare_in_full},
                        session.poll());
  Contribution contribution{wire::encode(outline), std::move(holdings), {}, {}};
  const Roles roles = session.route(introduce(store, contribution.outline, options, upload_bytes),
                                    [&](const auto& all) { return coordinator.assign_roles(all); });
  if (!roles.sends_outline) contribution.outline.clear();
  publication.is_leader = roles.is_leader;
  if (roles.is_leader) {
    store.make_directory("");
    const Listing listing = list_checkpoint(store);
    contribution.highest_id = listing.highest_id();
    for (const auto& [name, fingerprint] : DcpIndexes::read(store, listing).stock) {
      contribution.stock_indexes.push_back(fingerprint);
    }
    if (!contribution.stock_indexes.empty()) publication.stock_data = listing.stock_data;
  }
  const auto manifest = std::make_shared<Manifest>();
  Decision plan = session.exchange(
      contribution, [&](auto all) { return coordinator.plan(std::move(all), *manifest); });
  if (rank == 0) {
    coordinator.prepare_index(manifest);
  } else {
    *manifest = decode_manifest(plan.manifest);
  }
  id = manifest->id;

  session.enter("writing data");
  session.on_failure([&store, manifest, rank] { discard_data(store, *manifest, rank); });
  const WriteReport report =
      write_data(store, *manifest, state, stager, contribution.holdings.fingerprints,
                 {rank, options.compare_in_full, wave_bytes, upload_bytes}, session.poll());
  if (rank != 0) session.allow_commit();
  Decision approval = session.exchange(
      report, [&](auto all) { return coordinator.approve(std::move(all), *manifest); });

  publication.manifest = {id, std::move(approval.manifest)};
  publication.dcp_index = [&] {
    return rank == 0 ? coordinator.dcp_index()
                     : encode_dcp_index(*manifest, place_items(*manifest));
  };
  SaveResult result{manifest, std::move(plan.warnings)};
  std::ranges::move(approval.warnings, std::back_inserter(result.warnings));
  std::ranges::move(commit(session, store, publication), std::back_inserter(result.warnings));
  return result;
}

}  // namespace

SaveResult save(Session& session, Store& store, const State& state, Stager* stager,
                const SaveOptions& options) {
  const StoreScope scope(session, store);
  std::string id;
  try {
    return write_and_commit(session, store, state, stager, options, id);
  } catch (const Error& error) {
    // A later save deletes the files of this one, finished or not.
    if (error.cause() == Cause::NotFound && !id.empty()) require_no_successor(store, id);
    throw;
  }
}

}  // namespace shardkeep
