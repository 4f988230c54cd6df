#include "planning.h"

#include <algorithm>
#include <latch>
#include <map>

#include "base/crc32.h"
#include "communication/thread_group.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "loading.h"
#include "save/fingerprinter.h"
#include "save/planning.h"
#include "save/replicas.h"
#include "save/verify_writes.h"
#include "save/write_tasks.h"

namespace shardkeep::scale {
namespace {

constexpr LaneLimits kLanes{.per_host = limits::kThreads, .per_rank = limits::kFilesPerRank};

/// A clock that sleeps long, since thousands of threads on a few cores cannot look for messages as
/// often as real hosts could.
class SlowClock final : public Clock {
 public:
  void sleep(Duration duration) override {
    Clock::sleep(std::max<Duration>(duration, std::chrono::milliseconds(500)));
  }
};

Fingerprints fingerprints_of(const State& state) {
  return Fingerprinter(state, /*stager=*/nullptr, StagingBudget{}, [] {})
      .take(arrays_compared_first(state, /*is_alone=*/false));
}

/// Takes part in the planning as a rank other than 0. Unlike plan_save(), this does not decode the
/// manifest, because one process has no room for a copy on every rank.
void attend_planning(Session& session, PlanRequest request) {
  session.gather_deduplicated(std::move(request).encode(),
                              [](const DedupGather& /*requests*/) { return PlanReply{}; });
}

/// What one rank tells rank 0 after the plan is made.
struct RankReport {
  ReplicaComparison::Digests replicas;
  std::vector<WrittenFile> written;
};

/// Returns a rank's digests. Its large tensors are never read, so all replicas get one made-up
/// fingerprint.
ReplicaComparison::Digests digests_of(const State& state, int rank, const Manifest& plan,
                                      const Fingerprints& known) {
  const ReplicaComparison comparison(plan, state, rank, known);
  Fingerprints taken(state.arrays.size());
  for (const int array : comparison.arrays()) {
    taken[array].assign(state.arrays[array].shards.size(), Fingerprint{});
  }
  return comparison.digest(taken);
}

/// Makes up the report of a rank that has written just what the plan says.
RankReport report_of(const State& state, int rank, const Manifest& plan,
                     const PlacedItems& placed) {
  const Fingerprints fingerprints = fingerprints_of(state);
  const WriteTasks tasks =
      WriteTasks::list(plan, state, fingerprints, /*local_replicas=*/{}, {.rank = rank});
  std::map<int, WrittenFile> files;
  for (const std::vector<PieceWrite>& writes : tasks.writes_by_slice) {
    for (const PieceWrite& write : writes) {
      const int number = plan.file_of(write.id);
      WrittenFile& file = files[number];
      Item item = placed.empty() ? Item{} : placed[number].at(file.items.size());
      item.id = write.id;
      file.items.push_back(item);
      file.number = number;
      file.size = file.index_offset += plan.piece_bytes(write.id);
    }
  }
  RankReport report{.replicas = digests_of(state, rank, plan, fingerprints), .written = {}};
  for (auto& [number, file] : files) {
    // Real checksums look random, and their digits count towards the manifest's size.
    file.index_crc = crc32(bytes_of(std::to_string(number)));
    report.written.push_back(std::move(file));
  }
  return report;
}

/// Runs the rounds of one save with a thread for each rank, and meters rank 0.
class Simulation {
 public:
  explicit Simulation(const Job& job)
      : job_(&job),
        groups_(make_thread_groups(job.ranks)),
        descriptions_(job.ranks),
        reports_(job.ranks),
        started_(job.ranks),
        planned_(job.ranks) {}

  PlanningCost run() {
    for_each_state([&](int rank, const State& state) {
      descriptions_[rank] = describe(state, fingerprints_of(state));
    });
    on_each_rank(job_->ranks, [this](int rank) { run_rank(rank); });
    cost_.load_seconds = time_load_plan(*job_, job_->ranks / 3, decode_manifest(manifest_text_));
    return cost_;
  }

 private:
  /// Calls `work` with each rank's state. A state takes a megabyte, so only a few exist at a time.
  void for_each_state(const std::function<void(int, const State&)>& work) const {
    Workers(usable_threads(), job_->ranks, [&](const Workers::Context& context) {
      const auto rank = static_cast<int>(context.task);
      work(rank, job_->state_of(rank));
    }).wait([] {});
  }

  void run_rank(int rank) {
    MeteredGroup group(*groups_[rank]);
    PlanRequest request{.description = std::move(descriptions_[rank]),
                        .resources = {.lanes = kLanes},
                        .machine = Job::machine_of(rank)};
    Session session(group,
                    {.verb = "save", .typed_path = "ckpt", .resolved_path = "/scratch/run/ckpt"},
                    {.clock = &clock_});
    started_.arrive_and_wait();
    if (rank == 0) {
      plan(session, std::move(request));
      for_each_state([&](int other, const State& state) {
        reports_[other] = report_of(state, other, *plan_, dcp_index_.placed);
      });
    } else {
      session.start();
      attend_planning(session, std::move(request));
    }
    planned_.arrive_and_wait();

    std::string text;
    const Cost verification = cost_of([&] {
      ReplicaComparison::find_differing_holder_sets(session, reports_[rank].replicas);
      text = verify_writes(session, *plan_, reports_[rank].written,
                           [&]() -> const PlacedItems& { return dcp_index_.placed; });
    });
    session.finish();
    if (rank != 0) return;
    cost_.verification = verification;
    cost_.received_bytes = group.received_bytes;
    cost_.manifest_bytes = std::ssize(text);
    manifest_text_ = std::move(text);
  }

  /// Rank 0's part of the planning.
  void plan(Session& session, PlanRequest request) {
    const SaveOptions options;
    cost_.plan = cost_of([&] {
      session.start();
      plan_ = plan_save(session, std::move(request), options).manifest;
    });
    cost_.dcp_index = cost_of([&] { dcp_index_ = build_dcp_index(*plan_); });
    cost_.dcp_index_bytes = std::ssize(dcp_index_.pickle);
    for (const Array& array : plan_->arrays) {
      cost_.pieces += plan_->layouts[array.layout].pieces.size();
    }
  }

  const Job* job_;
  std::vector<std::unique_ptr<Group>> groups_;
  SlowClock clock_;
  std::vector<DedupGather::Parts> descriptions_;
  std::vector<RankReport> reports_;
  std::latch started_;
  std::latch planned_;
  std::shared_ptr<const Manifest> plan_;
  DcpIndex dcp_index_;
  std::string manifest_text_;
  PlanningCost cost_;
};

}  // namespace

PlanningCost simulate_planning(const Job& job) { return Simulation(job).run(); }

}  // namespace shardkeep::scale
