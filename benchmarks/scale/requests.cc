#include "requests.h"

#include <deque>

#include "communication/thread_group.h"
#include "loading.h"
#include "meter.h"
#include "save/save.h"
#include "support/faulty_store.h"
#include "support/memory_store.h"

namespace shardkeep::scale {
namespace {

/// Runs `work` as one call on all ranks, each host with a view of its own of `shared`.
Requests count(const Job& job, Store& shared,
               const std::function<void(Session&, Store&, const State&)>& work) {
  std::atomic<std::int64_t> all = 0;
  std::atomic<std::int64_t> listings = 0;
  const auto note = [&](const test::Operation& operation) {
    if (operation.verb != "list") {
      all += operation.verb == "append" ? 0 : 1;
      return;
    }
    const std::size_t names =
        shared.list(operation.name).value_or(std::vector<std::string>{}).size();
    const auto pages = static_cast<std::int64_t>(1 + (names / limits::kListingPage));
    all += pages;
    listings += pages;
  };
  std::deque<test::FaultyStore> hosts;
  for (int rank = 0; rank < job.ranks; rank += Job::kRanksPerHost) {
    hosts.emplace_back(shared, test::FaultyStore::Faults{.before = note});
  }
  const auto groups = make_thread_groups(job.ranks);
  int rounds = 0;
  on_each_rank(job.ranks, [&](int rank) {
    MeteredGroup group(*groups[rank]);
    Session session(group, {.verb = "use", .typed_path = "ckpt", .resolved_path = "ckpt"}, {});
    session.run([&] { work(session, hosts[rank / Job::kRanksPerHost], job.state_of(rank)); });
    if (rank == 1) rounds = group.messages_sent - 2;
  });
  return {.all = all, .listings = listings, .rounds = rounds};
}

}  // namespace

std::pair<Requests, Requests> count_requests(const Job& job) {
  test::MemoryStore store;
  std::vector<std::shared_ptr<PlanCache>> plans(job.ranks);
  for (auto& cache : plans) cache = std::make_shared<PlanCache>();
  const auto save = [&](Session& session, Store& host, const State& state) {
    SaveOptions options{.machine = Job::machine_of(session.rank())};
    options.plans = plans[session.rank()];
    Save(session, host, state, /*stager=*/nullptr, options).write_and_commit();
  };
  count(job, store, save);
  const Requests saving = count(job, store, save);
  return {saving, count(job, store, load_tensors)};
}

}  // namespace shardkeep::scale
