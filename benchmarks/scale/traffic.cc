// The ranks call the real steps of a save in their real order, but share one copy of the plan and
// write no data.
#include "traffic.h"

#include <latch>
#include <mutex>

#include "communication/session_keys.h"
#include "communication/thread_group.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "meter.h"
#include "save/commit.h"
#include "save/verify_writes.h"
#include "stand_ins.h"
#include "support/faulty_store.h"
#include "support/memory_store.h"

namespace shardkeep::scale {
namespace {

/// The lines of the record, from all ranks.
class TrafficLog {
 public:
  explicit TrafficLog(std::ostream& out) : out_(&out) {}

  void add(const char* part, int rank, const char* verb, const std::string& key,
           std::size_t bytes) {
    if (part == nullptr) return;
    const std::scoped_lock lock(mutex_);
    *out_ << part << ' ' << rank << ' ' << verb << ' ' << key << ' ' << bytes << '\n';
  }

 private:
  std::mutex mutex_;
  std::ostream* out_;
};

/// Logs the requests of one rank while `part` is set. A write is logged before it is made, and a
/// read after, so that the log has them in an order that can be replayed.
class LoggedGroup final : public Group {
 public:
  LoggedGroup(Group& real, TrafficLog& log) : real_(&real), log_(&log), combiner_(*this) {}

  [[nodiscard]] int rank() const override { return real_->rank(); }
  [[nodiscard]] int size() const override { return real_->size(); }

  void set(const Entries& entries, const Poll& poll) override {
    for (const auto& [key, value] : entries) log_->add(part, rank(), "set", key, value.size());
    real_->set(entries, poll);
  }
  Values get(const Keys& keys, const Poll& poll) override {
    Values values = real_->get(keys, poll);
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const auto& value = values[i];
      if (!value) continue;
      // A follower that finds the last call's id has looked in vain, as if it had found nothing.
      const bool is_id = keys[i].ends_with(SessionKeys::kCurrent);
      if (is_id && value->find(history().last_session_id) != std::string::npos) continue;
      log_->add(part, rank(), "peek", keys[i], value->size());
    }
    return values;
  }
  void erase(const Keys& keys, const Poll& poll) override {
    for (const std::string& key : keys) log_->add(part, rank(), "erase", key, 0);
    real_->erase(keys, poll);
  }
  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    return real_->claim(key, value, poll);
  }
  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                const Poll& poll) override {
    return real_->connect(name, timeout, poll);
  }
  Combiner* combiner() override { return real_->combiner() == nullptr ? nullptr : &combiner_; }

  const char* part = nullptr;

 private:
  class LoggedCombiner final : public Combiner {
   public:
    explicit LoggedCombiner(LoggedGroup& group) : group_(&group) {}

    void append(const Entries& entries, const Poll& poll) override {
      for (const auto& [key, value] : entries) {
        group_->log_->add(group_->part, group_->rank(), "append", key, value.size());
      }
      real().append(entries, poll);
    }
    std::string host_name() override { return real().host_name(); }
    std::string serve(const Poll& poll) override { return real().serve(poll); }
    std::unique_ptr<Group> reach(const std::string& address, const Poll& poll) override {
      return real().reach(address, poll);
    }

   private:
    Combiner& real() { return *group_->real_->combiner(); }
    LoggedGroup* group_;
  };

  Group* real_;
  TrafficLog* log_;
  LoggedCombiner combiner_;
};

/// A first save's planning, and then a whole second save.
class TwoSaves {
 public:
  TwoSaves(const Job& job, bool combines, std::ostream& out)
      : job_(&job),
        groups_(make_thread_groups(job.ranks, combines ? Job::kRanksPerHost : 0)),
        log_(out),
        descriptions_(describe_ranks(job)),
        own_parts_(job.ranks),
        started_(job.ranks),
        planned_(job.ranks) {
    for (int rank = 0; rank < job.ranks; rank += Job::kRanksPerHost) {
      hosts_.emplace_back(shared_, test::FaultyStore::Faults{});
    }
  }

  void run_rank(int rank) {
    LoggedGroup group(*groups_[rank], log_);
    const Call call{.verb = "save", .typed_path = "ckpt", .resolved_path = "/scratch/run/ckpt"};
    std::vector<std::uint64_t> tokens;
    started_.arrive_and_wait();
    Session first(group, call, {.clock = &clock_});
    first.run([&] { tokens.push_back(plan(first, {})); });
    if (rank == 0) reports_ = report_ranks(*job_, *plan_, placed_);
    planned_.arrive_and_wait();

    group.part = "stall";
    Session second(group, call, {.clock = &clock_});
    second.run([&] {
      // The round of Python's front end, on the names of moments.
      second.unite(std::vector{std::pair<std::string, std::string>("optimizer", "model")});
      if (plan(second, tokens) != tokens.front()) fail(ErrorCode::Other, "no plan was reused");
      ReplicaComparison::find_differing_holder_sets(second, reports_[rank].replicas);
      group.part = "later";
      write_and_commit(second, hosts_[rank / Job::kRanksPerHost]);
    });
  }

 private:
  /// Returns the plan's token.
  std::uint64_t plan(Session& session, const std::vector<std::uint64_t>& cached) {
    PlanRequest request = request_of(session.rank(), descriptions_[session.rank()]);
    if (session.rank() != 0) {
      request.resources.cached_plans = cached;
      return attend_planning(session, std::move(request), own_parts_[session.rank()]);
    }
    plan_ = plan_save(session, std::move(request), options_).manifest;
    return options_.plans->all().front()->token;
  }

  /// The rounds of Save::write_and_commit().
  void write_and_commit(Session& session, Store& store) {
    Commit step{.manifest = {},
                .dcp_index = [] { return "index"; },
                .is_leader = Leadership::elect(session, store).is_leader};
    step.manifest.id = session.gather(Predecessors{}, [&](const auto& /*by_rank*/) {
      store.make_directory("");
      return plan_->id;
    });
    step.manifest.text = verify_writes(session, *plan_, reports_[session.rank()].written,
                                       [&]() -> const PlacedItems& { return placed_; });
    commit(session, store, step);
  }

  const Job* job_;
  std::vector<std::unique_ptr<Group>> groups_;
  TrafficLog log_;
  SlowClock clock_;
  std::vector<DedupGather::Parts> descriptions_;
  std::vector<std::vector<int>> own_parts_;
  std::vector<RankReport> reports_;
  SaveOptions options_{.plans = std::make_shared<PlanCache>()};
  std::shared_ptr<const Manifest> plan_;
  PlacedItems placed_;
  test::MemoryStore shared_;
  std::deque<test::FaultyStore> hosts_;
  std::latch started_;
  std::latch planned_;
};

}  // namespace

void record_traffic(const Job& job, bool combines, std::ostream& out) {
  TwoSaves saves(job, combines, out);
  on_each_rank(job.ranks, [&](int rank) { saves.run_rank(rank); });
}

}  // namespace shardkeep::scale
