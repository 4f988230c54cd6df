#include "save/save.h"

#include <algorithm>

#include "base/advice.h"
#include "base/error.h"
#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "save/open_directory.h"
#include "save/replicas.h"
#include "save/second_copy.h"
#include "save/stable_files.h"
#include "save/verify_writes.h"
#include "save/write_data.h"

namespace shardkeep {
namespace {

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
    open(stamp);
    const std::vector<WrittenFile> written = write(stamp.reuse);
    if (stamp.changes != nullptr) stamp.changes->observe(*session_, *manifest_, written);
    verify(written);
    if (manifest_->copies > 1) make_second_copies(written, stamp.reuse);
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

void Save::open(const StepStamp& stamp) {
  store_ = &open_directory(*session_, *store_,
                           {.proposed_id = stamp.proposed_id,
                            .copies = options_.copies,
                            .warns_of_model = !stamp.label && !options_.storage_meta},
                           *manifest_, commit_);
  manifest_->label = stamp.label;
  manifest_->has_file_crcs = stamp.records_file_crcs;
  manifest_->is_converted = options_.is_converted;
  manifest_->storage_meta = options_.storage_meta;
  discard_on_failure(*session_, *store_, manifest_->id, files_of(*manifest_, session_->rank()));
}

std::vector<WrittenFile> Save::write(FileReuse* reuse) {
  if (session_->rank() == 0) {
    // .metadata lists every piece, which takes long in a large job, so it is built meanwhile.
    index_builder_ = std::make_unique<Workers>(
        /*threads=*/1, /*count=*/1,
        [this](const Workers::Context& /*context*/) { dcp_index_ = build_dcp_index(*manifest_); });
  }
  session_->enter("writing data");
  std::vector<int> stable;
  std::vector<int> others;
  for (const int file : files_of(*manifest_, session_->rank())) {
    (reuse != nullptr && manifest_->is_stable_file(file) ? stable : others).push_back(file);
  }
  WriteJob job{.store = store_,
               .manifest = manifest_.get(),
               .tasks = &write_tasks_,
               .stager = stager_,
               .has_snapshot = snapshot_.has_value(),
               .store_bytes = store_bytes(),
               .files_at_once = static_cast<int>(others.size())};
  std::vector<WrittenFile> written = write_data(*session_, job, others);
  if (!stable.empty()) {
    job.files_at_once =
        std::clamp(lane_limits_for(*store_, options_.threads, store_bytes()).per_rank, 1,
                   static_cast<int>(stable.size()));
    std::ranges::move(store_stable_files(*session_, job, stable, *reuse),
                      std::back_inserter(written));
  }
  session_->progress().complete();
  return written;
}

void Save::verify(const std::vector<WrittenFile>& written) {
  // Rank 0 may commit as soon as it has the last message that a rank sends before the commit. So
  // from just before that message, a failure on this rank must leave its files alone.
  if (session_->rank() != 0 && manifest_->copies <= 1) session_->allow_commit();
  const auto placed = [this]() -> const PlacedItems& { return await_dcp_index().placed; };
  commit_.manifest.text = verify_writes(*session_, *manifest_, written, placed);
}

void Save::make_second_copies(const std::vector<WrittenFile>& written, FileReuse* reuse) {
  // Only rank 0's text has the sizes of the files.
  const Manifest complete =
      decode_manifest(session_->offer(commit_.manifest.text, /*is_wanted=*/true));
  session_->enter("making the second copy");
  if (const auto plan =
          plan_second_copies(*session_, *store_, complete, written, options_.machine)) {
    std::vector<int> files = files_of(complete, session_->rank());
    files.insert(files.end(), plan->incoming.begin(), plan->incoming.end());
    discard_on_failure(*session_, *store_, complete.id, std::move(files));
    transfer_second_copies(*session_, *store_, complete, *plan, options_.memory, reuse);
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
