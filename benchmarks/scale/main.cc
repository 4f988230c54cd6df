// Runs the real planning, manifest and control code for simulated ranks.
#include <charconv>
#include <iomanip>
#include <iostream>
#include <span>

#include "base/error.h"
#include "planning.h"
#include "requests.h"

namespace shardkeep::scale {
namespace {

constexpr double kMB = 1e6;

void print_cell(double value, int digits, double bound = 0) {
  std::cout << " " << std::fixed << std::setprecision(digits) << value
            << (bound > 0 && value >= bound ? " MISSED |" : " |");
}

void print_planning(const Job& job) {
  const PlanningCost cost = simulate_planning(job);
  const auto megabytes = [](std::int64_t bytes) { return static_cast<double>(bytes) / kMB; };
  std::cout << "| " << job.name << " | " << cost.pieces << " |";
  print_cell(cost.plan.seconds + cost.proof.seconds, 2, 1);
  print_cell(megabytes(cost.plan.peak_bytes + cost.proof.peak_bytes), 0, 1000);
  print_cell(megabytes(cost.received_bytes), 0, 64);
  print_cell(megabytes(cost.manifest_bytes), 2, 8);
  print_cell(1000 * cost.load_seconds, 0, 50);
  print_cell(cost.dcp_index.seconds, 2);
  print_cell(megabytes(cost.dcp_index_bytes), 0);
  std::cout << "\n" << std::flush;
}

void print_requests(int ranks) {
  const Job job{"", ranks, 35, 1, 2, 1, 1, false, 16384};
  const auto [save, load] = count_requests(job);
  std::cout << "| " << ranks << " |";
  for (const Requests& requests : {save, load}) {
    print_cell(static_cast<double>(requests.all) / ranks, 1);
    print_cell(static_cast<double>(requests.listings) * Job::kRanksPerHost / ranks, 1);
    print_cell(requests.rounds, 0);
  }
  std::cout << "\n" << std::flush;
}

void run(int ranks, const std::string& only) {
  std::cout << ranks << " ranks and 1,000 tensors, with no cached plan\n\n"
            << "| Layout | Pieces | Plan and proof, CPU s | Their memory, MB | Received, MB "
               "| Manifest, MB | A rank's load plan, ms | .metadata, s | Its size, MB |\n"
            << "|---|---|---|---|---|---|---|---|---|\n";
  for (const Job& job : {
           Job{"FSDP", ranks},
           Job{.name = "HSDP, 32 replicas", .ranks = ranks, .replicas = 32},
           Job{.name = "FSDP + 8 tensor x 16 pipeline",
               .ranks = ranks,
               .stages = 16,
               .tensor_parallel = 8},
           Job{.name = "FSDP, with 5 widths of layers", .ranks = ranks, .widths = 5},
           Job{.name = "FSDP, with a key for each rank", .ranks = ranks, .has_own_key = true},
       }) {
    if (job.name.starts_with(only)) print_planning(job);
  }
  if (!only.empty()) return;
  std::cout << "\nWhole calls on one shared directory: HSDP, 35 tensors, 8 ranks to a host\n\n"
            << "| Ranks | Save: requests a rank | listings a host | rounds "
               "| Load: requests a rank | listings a host | rounds |\n"
            << "|---|---|---|---|---|---|---|\n";
  for (const int count : {32, 256, 2048}) print_requests(std::min(count, ranks));
}

}  // namespace
}  // namespace shardkeep::scale

int main(int count, char** values) try {
  const std::span arguments(values, count);
  const std::string_view given = count > 1 ? arguments[1] : "16384";
  int ranks = 0;
  std::from_chars(given.begin(), given.end(), ranks);
  if (ranks < 2048 || ranks % 128 != 0) {
    shardkeep::fail("usage: scale [RANKS [LAYOUT]], with a multiple of 128 from 2048 up");
  }
  shardkeep::scale::run(ranks, count > 2 ? arguments[2] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
