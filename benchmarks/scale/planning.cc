#include "planning.h"

#include <latch>

#include "communication/thread_group.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "loading.h"
#include "save/verify_writes.h"
#include "stand_ins.h"

namespace shardkeep::scale {
namespace {

/// Runs the rounds of one save with a thread for each rank, and meters rank 0.
class Simulation {
 public:
  explicit Simulation(const Job& job)
      : job_(&job),
        groups_(make_thread_groups(job.ranks)),
        descriptions_(describe_ranks(job)),
        started_(job.ranks),
        planned_(job.ranks) {}

  PlanningCost run() {
    on_each_rank(job_->ranks, [this](int rank) { run_rank(rank); });
    cost_.load_seconds = time_load_plan(*job_, job_->ranks / 3, decode_manifest(manifest_text_));
    return cost_;
  }

 private:
  void run_rank(int rank) {
    MeteredGroup group(*groups_[rank]);
    PlanRequest request = request_of(rank, std::move(descriptions_[rank]));
    Session session(group,
                    {.verb = "save", .typed_path = "ckpt", .resolved_path = "/scratch/run/ckpt"},
                    {.clock = &clock_});
    started_.arrive_and_wait();
    if (rank == 0) {
      plan(session, std::move(request));
      reports_ = report_ranks(*job_, *plan_, dcp_index_.placed);
    } else {
      session.start();
      std::vector<int> own_parts;
      attend_planning(session, std::move(request), own_parts);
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
