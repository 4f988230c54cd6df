#include "save/save.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "save/reclaim.h"
#include "save/replicas.h"
#include "save/second_copy.h"
#include "save/verify_writes.h"
#include "save/write_data.h"

namespace shardkeep {
namespace {

/// What rank 0 makes of all that the leaders find.
struct Succession {
  std::string id;
  std::vector<std::string> stock_indexes;
  int copies = 1;
  Reclaim reclaim = {};
  std::string model_file = {};

  static auto fields(auto& self) {
    return std::tie(self.id, self.stock_indexes, self.copies, self.reclaim, self.model_file);
  }
};

Lanes lanes_for(const Store& store, int threads, std::int64_t store_bytes) {
  const Store::Traits traits = store.traits();
  if (!traits.is_remote) return {std::min(threads, traits.files_per_host), limits::kFilesPerRank};
  // Uploads wait for the network, and not for a core.
  return {limits::kRanks, static_cast<int>(std::min(limits::kRemoteRequests / limits::kPartsAtOnce,
                                                    store_bytes / 3 / limits::kSmallestPartBytes))};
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
  // One batch is written while the next is staged.
  const std::int64_t batch_bytes = staging_bytes(options_.memory - store_bytes() -
                                                 (limits::kFilesPerRank * limits::kWriteBytes)) /
                                   2;
  const Fingerprinter fingerprinter(state, stager, batch_bytes, session.poll());
  Fingerprints prints = fingerprinter.take(arrays_compared_first(state, session.size() == 1));
  const auto make_plan = [&] {
    const Lanes lanes = lanes_for(store, options_.threads, store_bytes());
    return plan_save(
        session, {describe(state, prints), lanes, has_uncompared_copies(state, prints)}, options_);
  };
  Plan plan = make_plan();
  if (plan.findings.has_unproved_replicas) {
    session.enter("comparing replicas");
    const ReplicaComparison comparison(*plan.manifest, state, session.rank(), prints);
    const Fingerprints taken = fingerprinter.take(comparison.arrays());
    const auto divided = ReplicaComparison::find_divided_groups(session, comparison.digest(taken));
    comparison.report(divided, taken, prints);
    if (!divided.empty()) plan = make_plan();
  }
  manifest_ = std::move(plan.manifest);
  session.warn(plan.findings.warnings);
  write_tasks_ = {
      *manifest_, state, prints, plan.findings.local_copies, {session.rank(), batch_bytes}};
}

std::int64_t Save::store_bytes() const {
  const Store::Traits traits = store_->traits();
  if (traits.is_remote) return options_.memory / 2;
  constexpr std::int64_t kMost = 2 * limits::kDirectWriteBytes * limits::kFilesPerRank;
  return traits.is_memory ? 0 : std::min(options_.memory / 4, kMost);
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
    write();
    commit_.dcp_index = [&] {
      return index_builder_ ? dcp_index().pickle : build_dcp_index(*manifest_).pickle;
    };
    return {manifest_, commit(*session_, *store_, commit_)};
  } catch (const Error& error) {
    // A later save deletes the files of this one, finished or not.
    const std::string& id = commit_.manifest.id;
    if (error.code() == ErrorCode::FileNotFound && !id.empty()) require_no_later_save(*store_, id);
    throw;
  }
}

void Save::open_directory(const StepStamp& stamp) {
  session_->enter("opening the directory");
  if (store_->identity().empty()) store_->make_directory("");
  commit_.is_leader = Leadership::elect(*session_, *store_).is_leader;

  Predecessors own;
  if (commit_.is_leader) {
    store_->make_directory("");
    own = Predecessors::in(*store_);
    // Whoever created them may have been killed before syncing them. A save that has got as far as
    // writing here has done this already.
    if (own.highest_id.empty()) store_->sync_ancestors();
    commit_.stock_data = own.stock_data;
  }
  Succession all = session_->gather(own, [&](const auto& found) {
    std::string highest = stamp.after_id;
    std::set<std::string> indexes;
    std::vector<Leftovers> leftovers;
    std::string model_file;
    for (const Predecessors& one : found) {
      highest = std::max(highest, one.highest_id);
      indexes.insert(one.stock_indexes.begin(), one.stock_indexes.end());
      leftovers.push_back(one.leftovers);
      model_file = std::max(model_file, one.model_file);
    }
    Clock& clock = session_->clock();
    commit_.manifest.id = make_save_id(highest, clock.unix_time(), clock.random());
    // Before any rank knows the id, and so before any data.
    commit_.draft = open_draft(*store_, commit_.manifest.id);
    session_->on_failure([store = store_, id = commit_.manifest.id] { discard_draft(*store, id); });
    return Succession{commit_.manifest.id,
                      {indexes.begin(), indexes.end()},
                      options_.copies,
                      store_->traits().is_bucket ? Reclaim{} : Reclaim::of(leftovers),
                      model_file};
  });
  commit_.manifest.id = manifest_->id = all.id;
  manifest_->replaces = std::move(all.stock_indexes);
  manifest_->copies = all.copies;
  manifest_->label = stamp.label;
  manifest_->is_converted = options_.is_converted;
  manifest_->storage_meta = options_.storage_meta;
  if (!all.model_file.empty() && !stamp.label && !options_.storage_meta) {
    session_->warn(
        {concat("the folder also holds ", all.model_file, advice(Advice::PreferOnLoad, ", so "))});
  }
  discard_on_failure({});
  reclaim_room(*session_, *store_, all.reclaim, commit_.is_leader, all.id);
}

const DcpIndex& Save::dcp_index() {
  index_builder_->wait(session_->poll());
  return dcp_index_;
}

void Save::discard_on_failure(std::vector<int> copies) {
  const int rank = session_->rank();
  std::vector<int> files = std::move(copies);
  std::ranges::copy(files_of(*manifest_, rank), std::back_inserter(files));
  session_->on_failure([store = store_, id = manifest_->id, files, rank] {
    discard_data(*store, id, files);
    if (rank == 0) discard_draft(*store, id);
  });
}

void Save::write() {
  const int rank = session_->rank();
  if (rank == 0) {
    index_builder_ = std::make_unique<Workers>(1, 1, [this](const Workers::Context& /*context*/) {
      dcp_index_ = build_dcp_index(*manifest_);
    });
  }
  session_->enter("writing data");
  const auto written =
      write_data(*session_, *store_, *manifest_, write_tasks_, stager_, store_bytes());

  const bool makes_copies = manifest_->copies > 1;
  if (rank != 0 && !makes_copies) session_->allow_commit();
  commit_.manifest.text = verify_writes(*session_, *manifest_, written,
                                        [&]() -> const PlacedItems& { return dcp_index().placed; });
  if (!makes_copies) return;
  const Manifest complete = decode_manifest(session_->offer(commit_.manifest.text, true));
  const auto note_copies = [this](std::vector<int> files) { discard_on_failure(std::move(files)); };
  if (!make_second_copies(*session_, *store_, complete, written, options_, note_copies)) {
    session_->warn({"there is no second copy, as all ranks see the same directory" +
                    advice(Advice::CopiesArePrivate)});
  }
  if (rank != 0) session_->allow_commit();
  session_->barrier();
}

}  // namespace shardkeep
