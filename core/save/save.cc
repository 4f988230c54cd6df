#include "save/save.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "base/error.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "save/reclaim.h"
#include "save/replicas.h"
#include "save/second_copy.h"
#include "save/verify_writes.h"
#include "save/write_data.h"

namespace shardkeep {
namespace {

/// What rank 0 decides from the Predecessors of all leaders, and tells every rank.
struct DirectoryPlan {
  /// The id of the new save.
  std::string id = {};
  std::vector<std::string> stock_indexes = {};
  int copies = 1;
  Reclaim reclaim = {};
  std::string model_file = {};

  static auto fields(auto& self) {
    return std::tie(self.id, self.stock_indexes, self.copies, self.reclaim, self.model_file);
  }
};

/// Joins what the leaders have found. The new save id, which is `proposed_id` if that will do,
/// sorts above every id in any directory, because a load takes the highest: a slow clock must not
/// hide the new checkpoint.
DirectoryPlan plan_directory(const std::vector<Predecessors>& by_rank,
                             const std::string& proposed_id, Clock& clock) {
  DirectoryPlan plan;
  std::string highest;
  std::set<std::string> stock_indexes;
  std::vector<Leftovers> leftovers;
  for (const Predecessors& found : by_rank) {
    highest = std::max(highest, found.highest_id);
    stock_indexes.insert(found.stock_indexes.begin(), found.stock_indexes.end());
    leftovers.push_back(found.leftovers);
    plan.model_file = std::max(plan.model_file, found.model_file);
  }
  plan.id = proposed_id > highest ? proposed_id
                                  : make_save_id(highest, clock.unix_time(), clock.random());
  plan.stock_indexes.assign(stock_indexes.begin(), stock_indexes.end());
  plan.reclaim = Reclaim::of(leftovers);
  return plan;
}

/// On a leader: creates the directory durably, and returns what it holds.
Predecessors create_and_scan(Store& store) {
  store.make_directory("");
  Predecessors found = Predecessors::in(store);
  // Whoever created the parent directories may have been killed before syncing them. Any save that
  // has got as far as writing here has synced them already.
  if (found.highest_id.empty()) store.sync_ancestors();
  return found;
}

LaneLimits lane_limits_for(const Store& store, int threads, std::int64_t store_bytes) {
  const Store::Traits traits = store.traits();
  if (!traits.is_remote) {
    return {.per_host = std::min(threads, traits.files_per_host),
            .per_rank = limits::kFilesPerRank};
  }
  // Uploads wait for the network and not for a core, so only requests and memory limit them.
  const std::int64_t by_requests = limits::kRemoteRequests / limits::kPartsAtOnce;
  const std::int64_t by_memory = store_bytes / 3 / limits::kSmallestPartBytes;
  return {.per_host = limits::kRanks,
          .per_rank = static_cast<int>(std::min(by_requests, by_memory))};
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
  const StagingBudget staging = staging_budget();
  const Fingerprinter fingerprinter(state, stager, staging, session.poll());
  Fingerprints known =
      fingerprinter.take(arrays_compared_first(state, /*is_alone=*/session.size() == 1));

  Plan plan = describe_and_plan(known);
  if (plan.details.has_uncompared_replicas &&
      find_differing_replicas(*plan.manifest, fingerprinter, known)) {
    plan = describe_and_plan(known);
  }

  manifest_ = std::move(plan.manifest);
  session.warn(plan.details.warnings);
  write_tasks_ = WriteTasks::list(*manifest_, state, known, plan.details.local_replicas,
                                  {.rank = session.rank(), .staging = staging});
}

std::vector<int> Save::take_snapshot(bool overlaps) {
  session_->enter("taking the snapshot");
  snapshot_.emplace(write_tasks_, *manifest_, *state_, *stager_, overlaps, session_->poll());
  state_ = nullptr;
  stager_ = nullptr;
  return snapshot_->deferred_arrays();
}

void Save::finish_snapshot() {
  if (snapshot_) snapshot_->finish(session_->poll());
}

SaveResult Save::write_and_commit(const StepStamp& stamp) {
  const StoreScope scope(*session_, *store_);
  try {
    open_directory(stamp);
    const std::vector<WrittenFile> written = write();
    verify(written);
    if (manifest_->copies > 1) make_second_copies(written);
    return {.plan = manifest_, .owns_directory = commit_and_clean_up()};
  } catch (const Error& error) {
    // Another job's later save deletes the files of this one. Where that is why a file is missing,
    // the conflict is the better error.
    const std::string& id = commit_.manifest.id;
    if (error.code() == ErrorCode::FileNotFound && !id.empty()) require_no_later_save(*store_, id);
    throw;
  }
}

Plan Save::describe_and_plan(const Fingerprints& known) {
  PlanRequest request{
      .description = describe(*state_, known, session_->size()),
      .resources = {.lanes = lane_limits_for(*store_, options_.threads, store_bytes()),
                    .has_uncompared_local_replicas = has_uncompared_local_replicas(*state_, known)},
      .machine = options_.machine};
  return plan_save(*session_, std::move(request), options_);
}

bool Save::find_differing_replicas(const Manifest& plan, const Fingerprinter& fingerprinter,
                                   Fingerprints& known) {
  session_->enter("comparing replicas");
  const ReplicaComparison comparison(plan, *state_, session_->rank(), known);
  const Fingerprints taken = fingerprinter.take(comparison.arrays());
  const std::vector<int> differing =
      ReplicaComparison::find_differing_holder_sets(*session_, comparison.digest(taken));
  comparison.add_fingerprints(differing, taken, known);
  return !differing.empty();
}

void Save::open_directory(const StepStamp& stamp) {
  session_->enter("opening the directory");
  if (store_->identity().empty()) store_->make_directory("");
  commit_.is_leader = Leadership::elect(*session_, *store_).is_leader;
  const Predecessors found = commit_.is_leader ? create_and_scan(*store_) : Predecessors{};
  commit_.stock_data = found.stock_data;

  DirectoryPlan plan = session_->gather(found, [&](const std::vector<Predecessors>& by_rank) {
    DirectoryPlan decided = plan_directory(by_rank, stamp.proposed_id, session_->clock());
    decided.copies = options_.copies;
    // The draft must exist before any other rank knows the id, and so before any data does.
    commit_.manifest.id = decided.id;
    commit_.draft = open_draft(*store_, decided.id);
    session_->on_failure([store = store_, id = decided.id] { discard_draft(*store, id); });
    // A bucket never runs out of room, and has no drafts with which to stop a running save.
    if (store_->traits().is_bucket) decided.reclaim = {};
    return decided;
  });

  commit_.manifest.id = manifest_->id = plan.id;
  manifest_->replaces = std::move(plan.stock_indexes);
  manifest_->copies = plan.copies;
  manifest_->label = stamp.label;
  manifest_->is_converted = options_.is_converted;
  manifest_->storage_meta = options_.storage_meta;
  if (!plan.model_file.empty() && !stamp.label && !options_.storage_meta) {
    session_->warn(
        {concat("the folder also holds ", plan.model_file, advice(Advice::PreferOnLoad, ", so "))});
  }
  discard_on_failure(/*second_copies=*/{});
  reclaim_room(*session_, *store_, plan.reclaim, commit_.is_leader, plan.id);
}

std::vector<WrittenFile> Save::write() {
  if (session_->rank() == 0) {
    // .metadata lists every piece, which takes long in a large job, so it is built meanwhile.
    index_builder_ = std::make_unique<Workers>(
        /*threads=*/1, /*count=*/1,
        [this](const Workers::Context& /*context*/) { dcp_index_ = build_dcp_index(*manifest_); });
  }
  session_->enter("writing data");
  return write_data(*session_, *store_, *manifest_, write_tasks_, stager_, store_bytes());
}

void Save::verify(const std::vector<WrittenFile>& written) {
  // Rank 0 may commit as soon as it has the last message that a rank sends before the commit. So
  // from just before that message, a failure on this rank must leave its files alone.
  if (session_->rank() != 0 && manifest_->copies <= 1) session_->allow_commit();
  const auto placed = [this]() -> const PlacedItems& { return await_dcp_index().placed; };
  commit_.manifest.text = verify_writes(*session_, *manifest_, written, placed);
}

void Save::make_second_copies(const std::vector<WrittenFile>& written) {
  // Only rank 0's text has the sizes of the files.
  const Manifest complete =
      decode_manifest(session_->offer(commit_.manifest.text, /*is_wanted=*/true));
  session_->enter("making the second copy");
  if (const auto plan =
          plan_second_copies(*session_, *store_, complete, written, options_.machine)) {
    discard_on_failure(plan->incoming);
    transfer_second_copies(*session_, *store_, complete, *plan, options_.memory);
  } else {
    session_->warn({"there is no second copy, as all ranks see the same directory" +
                    advice(Advice::CopiesArePrivate)});
  }
  if (session_->rank() != 0) session_->allow_commit();  // as in verify()
  session_->barrier();
}

bool Save::commit_and_clean_up() {
  commit_.dcp_index = [this] {
    return index_builder_ ? await_dcp_index().pickle : build_dcp_index(*manifest_).pickle;
  };
  return commit(*session_, *store_, commit_);
}

void Save::discard_on_failure(std::vector<int> second_copies) {
  const int rank = session_->rank();
  std::vector<int> files = std::move(second_copies);
  std::ranges::copy(files_of(*manifest_, rank), std::back_inserter(files));
  session_->on_failure([store = store_, id = manifest_->id, files, rank] {
    discard_data(*store, id, files);
    if (rank == 0) discard_draft(*store, id);
  });
}

const DcpIndex& Save::await_dcp_index() {
  index_builder_->wait(session_->poll());
  return dcp_index_;
}

std::int64_t Save::store_bytes() const {
  const Store::Traits traits = store_->traits();
  if (traits.is_remote) return options_.memory / 2;
  constexpr std::int64_t kMost = 2 * limits::kDirectWriteBytes * limits::kFilesPerRank;
  return traits.is_memory ? 0 : std::min(options_.memory / 4, kMost);
}

StagingBudget Save::staging_budget() const {
  constexpr std::int64_t kWriterBytes = limits::kFilesPerRank * limits::kWriteBytes;
  return StagingBudget::within(options_.memory - store_bytes() - kWriterBytes);
}

}  // namespace shardkeep
