// Builds each rank's state in turn, and keeps only the messages that come of it.
#include "stand_ins.h"

#include <map>

#include "base/crc32.h"
#include "save/fingerprinter.h"
#include "save/write_tasks.h"

namespace shardkeep::scale {
namespace {

Fingerprints fingerprints_of(const State& state) {
  return Fingerprinter(state, /*stager=*/nullptr, StagingBudget{}, [] {})
      .take(arrays_compared_first(state, /*is_alone=*/false));
}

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

/// Calls `work` with each rank's state. A state takes a megabyte, so only a few exist at a time.
void for_each_state(const Job& job, const std::function<void(int, const State&)>& work) {
  Workers(usable_threads(), job.ranks, [&](const Workers::Context& context) {
    const auto rank = static_cast<int>(context.task);
    work(rank, job.state_of(rank));
  }).wait([] {});
}

}  // namespace

std::vector<DedupGather::Parts> describe_ranks(const Job& job) {
  std::vector<DedupGather::Parts> descriptions(job.ranks);
  for_each_state(job, [&](int rank, const State& state) {
    descriptions[rank] = describe(state, fingerprints_of(state), job.ranks);
  });
  return descriptions;
}

PlanRequest request_of(int rank, DedupGather::Parts description) {
  return {.description = std::move(description),
          .resources = {.lanes = {.per_host = limits::kThreads, .per_rank = limits::kFilesPerRank}},
          .machine = Job::machine_of(rank)};
}

std::uint64_t attend_planning(Session& session, PlanRequest request, std::vector<int>& own_parts) {
  const auto never_called = [](const DedupGather& /*requests*/) { return PlanReply{}; };
  return session.gather_deduplicated(std::move(request).encode(), own_parts, never_called).token;
}

std::vector<RankReport> report_ranks(const Job& job, const Manifest& plan,
                                     const PlacedItems& placed) {
  std::vector<RankReport> reports(job.ranks);
  for_each_state(job, [&](int rank, const State& state) {
    reports[rank] = report_of(state, rank, plan, placed);
  });
  return reports;
}

}  // namespace shardkeep::scale
