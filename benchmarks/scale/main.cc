// The scale benchmark: runs the real planning, manifest and control code for thousands of simulated
// ranks, and prints the tables of docs/performance.md. It also records traffic for control.py.
#include <charconv>
#include <iomanip>
#include <iostream>
#include <span>

#include "base/error.h"
#include "planning.h"
#include "requests.h"
#include "traffic.h"

namespace shardkeep::scale {
namespace {

constexpr double kMB = 1e6;

/// How to print a figure. One that reaches its `target` is marked, unless that is 0.
struct Cell {
  int digits = 0;
  double target = 0;
};

void print_cell(double value, const Cell& cell = {}) {
  std::cout << " " << std::fixed << std::setprecision(cell.digits) << value
            << (cell.target > 0 && value >= cell.target ? " MISSED |" : " |");
}

void print_planning(const Job& job) {
  const PlanningCost cost = simulate_planning(job);
  const auto megabytes = [](std::int64_t bytes) { return static_cast<double>(bytes) / kMB; };
  std::cout << "| " << job.name << " | " << cost.pieces << " |";
  print_cell(cost.plan.seconds, {.digits = 2, .target = 1});
  print_cell(cost.verification.seconds, {.digits = 2});
  print_cell(megabytes(cost.plan.peak_bytes + cost.verification.peak_bytes), {.target = 1000});
  print_cell(megabytes(cost.received_bytes), {.target = 64});
  print_cell(megabytes(cost.manifest_bytes), {.digits = 2, .target = 8});
  print_cell(1000 * cost.load_seconds, {.target = 50});
  print_cell(cost.dcp_index.seconds, {.digits = 2});
  print_cell(megabytes(cost.dcp_index_bytes));
  std::cout << "\n" << std::flush;
}

void print_requests(int ranks) {
  const Job job{.ranks = ranks, .tensors = 35, .replicas = 2, .narrowing = 16384};
  const auto [save, load] = count_requests(job);
  std::cout << "| " << ranks << " |";
  for (const Requests& requests : {save, load}) {
    print_cell(static_cast<double>(requests.all) / ranks, {.digits = 1});
    print_cell(static_cast<double>(requests.listings) * Job::kRanksPerHost / ranks, {.digits = 1});
    print_cell(requests.rounds);
  }
  std::cout << "\n" << std::flush;
}

/// Prints both tables or, if `only` is given, just the layouts whose names start with it, or for
/// "requests" just the second table.
void run(int ranks, const std::string& only) {
  std::cout << ranks << " ranks and 1,000 tensors, with no cached plan\n\n"
            << "| Layout | Pieces | Plan, CPU s | Proof, CPU s | Their memory, MB | Received, MB "
               "| Manifest, MB | A rank's load plan, ms | .metadata, s | Its size, MB |\n"
            << "|---|---|---|---|---|---|---|---|---|---|\n";
  for (const Job& job : {
           Job{.name = "FSDP", .ranks = ranks},
           Job{.name = "HSDP, 32 replicas", .ranks = ranks, .replicas = 32},
           Job{.name = "FSDP + 8 tensor x 16 pipeline",
               .ranks = ranks,
               .stages = 16,
               .tensor_parallel = 8},
           Job{.name = "FSDP, with 5 widths of layers", .ranks = ranks, .widths = 5},
           Job{.name = "FSDP, with a key for each rank", .ranks = ranks, .has_own_key = true},
           Job{.name = "FSDP, with 1,000 shapes and 10 PerRank leaves",
               .ranks = ranks,
               .has_distinct_shapes = true,
               .per_rank_leaves = 10},
       }) {
    if (job.name.starts_with(only)) print_planning(job);
  }
  if (!only.empty() && only != "requests") return;
  std::cout << "\nWhole calls on one shared directory: HSDP, 35 tensors, 8 ranks to a host\n\n"
            << "| Ranks | Save: requests a rank | listings a host | rounds "
               "| Load: requests a rank | listings a host | rounds |\n"
            << "|---|---|---|---|---|---|---|\n";
  for (const int count : {32, 256, 2048}) print_requests(std::min(count, ranks));
}

}  // namespace
}  // namespace shardkeep::scale

int main(int count, char** values) try {
  std::span arguments = std::span(values, count).subspan(1);
  const bool records_traffic = !arguments.empty() && arguments[0] == std::string_view("traffic");
  if (records_traffic) arguments = arguments.subspan(1);
  const std::string_view given = arguments.empty() ? "16384" : arguments[0];
  const std::string choice = arguments.size() > 1 ? arguments[1] : "";
  int ranks = 0;
  std::from_chars(given.begin(), given.end(), ranks);
  if (ranks < 2048 || ranks % 128 != 0) {
    shardkeep::fail(shardkeep::ErrorCode::Usage,
                    "usage: scale [RANKS [LAYOUT | requests]] or scale traffic [RANKS [direct]], "
                    "with a multiple of 128 from 2048 up");
  }
  if (records_traffic) {
    shardkeep::scale::record_traffic({.ranks = ranks, .per_rank_leaves = 1}, choice != "direct",
                                     std::cout);
  } else {
    shardkeep::scale::run(ranks, choice);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
