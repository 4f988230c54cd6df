#include "planning.h"

#include <algorithm>
#include <latch>
#include <map>

#include "communication/thread_group.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "loading.h"
#include "save/planning.h"
#include "save/replicas.h"
#include "save/verify_writes.h"
#include "save/write_tasks.h"

namespace shardkeep::scale {
namespace {

constexpr Lanes kLanes{limits::kThreads, limits::kFilesPerRank};

/// So many threads on a few cores must not look for messages as often as hosts could.
class SlowClock final : public Clock {
 public:
  void sleep(Duration duration) override {
    Clock::sleep(std::max<Duration>(duration, std::chrono::milliseconds(500)));
  }
};

Fingerprints fingerprints_of(const State& state) {
  return Fingerprinter(state, nullptr, 0, [] {}).take(arrays_compared_first(state, false));
}

/// What one rank reports after the plan is made.
struct Evidence {
  ReplicaComparison::Digests replicas;
  std::vector<WrittenFile> written;
};

/// The state has no memory for its large tensors, so all replicas get one fingerprint.
ReplicaComparison::Digests digests_of(const State& state, int rank, const Manifest& plan,
                                      const Fingerprints& known) {
  const ReplicaComparison comparison(plan, state, rank, known);
  Fingerprints taken(state.arrays.size());
  for (const int array : comparison.arrays()) {
    taken[array].assign(state.arrays[array].shards.size(), Fingerprint{1, 2, 3});
  }
  return comparison.digest(taken);
}

Evidence evidence_of(const State& state, int rank, const Manifest& plan,
                     const PlacedItems& placed) {
  const Fingerprints prints = fingerprints_of(state);
  const WriteTasks write_tasks(plan, state, prints, {}, {rank});
  std::map<int, WrittenFile> files;
  for (const SliceWrites& duty : write_tasks.writes_by_slice) {
    for (const SliceWrites::Write& write : duty.writes) {
      const int number = plan.file_of(write.id);
      WrittenFile& file = files[number];
      Item item = placed.empty() ? Item{} : placed[number].at(file.items.size());
      item.id = write.id;
      file.items.push_back(item);
      file.number = number;
      file.size = file.index_offset += plan.piece_bytes(write.id);
    }
  }
  Evidence evidence{digests_of(state, rank, plan, prints), {}};
  for (auto& [number, file] : files) {
    file.index_crc = static_cast<std::uint32_t>(Clock::system().random());
    evidence.written.push_back(std::move(file));
  }
  return evidence;
}

class Simulation {
 public:
  explicit Simulation(const Job& job)
      : job_(&job),
        groups_(make_thread_groups(job.ranks)),
        descriptions_(job.ranks),
        evidence_(job.ranks),
        started_(job.ranks),
        done_(job.ranks) {}

  PlanningCost run() {
    for_each_state([&](int rank, const State& state) {
      descriptions_[rank] = describe(state, fingerprints_of(state));
    });
    on_each_rank(job_->ranks, [this](int rank) { run_rank(rank); });
    cost_.load_seconds = time_load_plan(*job_, job_->ranks / 3, decode_manifest(manifest_text_));
    return cost_;
  }

 private:
  /// A state takes a megabyte, so only a few exist at a time.
  void for_each_state(const std::function<void(int, const State&)>& work) const {
    Workers(usable_threads(), job_->ranks, [&](const Workers::Context& context) {
      const auto rank = static_cast<int>(context.task);
      work(rank, job_->state_of(rank));
    }).wait([] {});
  }

  void run_rank(int rank) {
    MeteredGroup group(*groups_[rank]);
    SaveOptions options;
    options.machine = Job::machine_of(rank);
    Session session(group, {"save", "ckpt", "/scratch/run/ckpt"}, {.clock = &clock_});
    started_.arrive_and_wait();
    if (rank == 0) {
      plan(session, options);
      for_each_state([&](int other, const State& state) {
        evidence_[other] = evidence_of(state, other, *plan_, dcp_index_.placed);
      });
    } else {
      session.start();
      attend_planning(session, {std::move(descriptions_[rank]), kLanes}, options);
    }
    done_.arrive_and_wait();

    std::string text;
    const Cost proof = cost_of([&] {
      ReplicaComparison::find_divided_groups(session, evidence_[rank].replicas);
      text = verify_writes(session, *plan_, evidence_[rank].written,
                           [&]() -> const PlacedItems& { return dcp_index_.placed; });
    });
    session.finish();
    if (rank != 0) return;
    cost_.proof = proof;
    cost_.received_bytes = group.received_bytes;
    cost_.manifest_bytes = std::ssize(text);
    manifest_text_ = std::move(text);
  }

  void plan(Session& session, const SaveOptions& options) {
    cost_.plan = cost_of([&] {
      session.start();
      plan_ = plan_save(session, {std::move(descriptions_[0]), kLanes}, options).manifest;
    });
    cost_.dcp_index = cost_of([&] { dcp_index_ = build_dcp_index(*plan_); });
    cost_.dcp_index_bytes = std::ssize(dcp_index_.pickle);
    for (const Array& array : plan_->arrays)
      cost_.pieces += plan_->layouts[array.layout].pieces.size();
  }

  const Job* job_;
  std::vector<std::unique_ptr<Group>> groups_;
  SlowClock clock_;
  std::vector<DedupGather::Parts> descriptions_;
  std::vector<Evidence> evidence_;
  std::latch started_;
  std::latch done_;
  std::shared_ptr<const Manifest> plan_;
  DcpIndex dcp_index_;
  std::string manifest_text_;
  PlanningCost cost_;
};

}  // namespace

PlanningCost simulate_planning(const Job& job) { return Simulation(job).run(); }

}  // namespace shardkeep::scale
