#include "run.h"

#include <algorithm>

#include "damage.h"
#include "evaluator.h"
#include "loader.h"
#include "tier_jobs.h"
#include "trainer.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

constexpr int kVersionsPerJob = 30;
constexpr Time kUsualSave = 25ms;

class Director {
 public:
  Director(const Scenario& scenario, Chaos& chaos, bool is_scripted)
      : world_(scenario, chaos), chaos_(&chaos), is_scripted_(is_scripted) {}

  const World& play() {
    const Scenario& scenario = *world_.scenario;
    constexpr std::array kByStorage{Event::SharedDisk, Event::PrivateDisks, Event::CachingMount,
                                    Event::Bucket};
    chaos_->count(kByStorage.at(static_cast<std::size_t>(scenario.storage)));
    if (scenario.copies == 2) chaos_->count(Event::TwoCopies);
    if (scenario.style) chaos_->count(Event::Manager);
    if (scenario.tiers) chaos_->count(Event::Tiers);
    if (scenario.room > 0) chaos_->count(Event::TightDisk);
    for (int act = 0; act < std::ssize(scenario.acts) && world_.violation().empty(); ++act) {
      if (act > 0) chaos_->count(Event::Restart);
      run_jobs(scenario.acts[act], act);
      judge_remains(scenario.acts[act]);
      inflict_damage(scenario.acts[act]);
    }
    return world_;
  }

 private:
  void run_jobs(const Act& act, int number) {
    Training training{number, 2 * number * kVersionsPerJob, act.other_job.has_value()};
    training.before_save = [&](int made) {
      if (made == 1) arm(act);
      if (made == act.job.saves - 1) launch_company(act, number);
      if (made == act.job.rots_before_save) rot_step(world_, act.job.hosts.front(), Tier::Root);
      if (made > 0 || act.job.root_outage == 0s) return;
      chaos_->count(Event::RootOutage);
      chaos_->cut_off_bucket(act.job.root_outage);
    };
    const std::optional<TierPlan>& tiers = world_.scenario->tiers;
    if (tiers) {
      const int host_set = act.job.hosts.front() / tiers->hosts_per_set;
      if (host_set > 0) chaos_->count(Event::MovedJob);
      world_.tier_ledger.begin_job(host_set);
    }
    if (!act.spares_first_save || is_scripted_) arm(act);
    world_.expire_blinding_listings();
    launch_job(world_, "job", act.job, job_keys_, 0s,
               [&](Rank& rank) { (tiers ? train_on_tiers : train)(rank, training); });
    if (act.evaluator) {
      launch_job(world_, "evaluator", *act.evaluator, fresh_keys_.emplace_back(), 0s,
                 [earlier = world_.ledger](Rank& rank) { evaluate(rank, earlier); });
    }
    run_to_end();
    for (const auto& [job, steps] : std::exchange(world_.stops, {})) {
      if (steps.size() > 1 && !chaos_->has_struck())
        world_.report("ranks stopped at different steps");
      if (*steps.begin() >= 0) chaos_->count(Event::Preempted);
    }
  }

  void arm(const Act& act) { chaos_->arm(is_scripted_ ? 1 : act.rarity, world_.scenario->timeout); }

  /// On the job's rank 0, which may give the others a head start.
  void launch_company(const Act& act, int number) {
    if (!act.other_job && !act.reader) return;
    Dice dice(chaos_->scheduler().random());
    world_.expire_blinding_listings();
    if (act.other_job) {
      chaos_->count(Event::OtherJob);
      has_had_other_job_ = true;
      const Training training{number, ((2 * number) + 1) * kVersionsPerJob, true};
      launch_job(world_, "other", *act.other_job, fresh_keys_.emplace_back(),
                 dice.below(kUsualSave), [training](Rank& rank) { train(rank, training); });
    }
    if (act.reader) {
      chaos_->count(Event::Reader);
      launch_job(world_, "reader", *act.reader, fresh_keys_.emplace_back(),
                 dice.below(2 * kUsualSave),
                 [earlier = world_.ledger](Rank& rank) { read_beside(rank, earlier); });
    }
    chaos_->scheduler().pass(dice.below(kUsualSave));
  }

  void judge_remains(const Act& act) {
    chaos_->calm();
    const std::vector<int>& disks = world_.scenario->disks;
    for (int host = 0; act.ends_in_power_cut && host < std::ssize(disks); ++host) {
      const bool has_own_disk =
          world_.scenario->tiers || host == 0 || disks[host] != disks[host - 1];
      if (has_own_disk) world_.cut_power(host);
    }
    if (act.lost_host) world_.lose_disk(*act.lost_host);
    world_.expire_blinding_listings();
    launch_job(world_, "judge", act.judge, fresh_keys_.emplace_back(), 0s, [&](Rank& rank) {
      if (world_.scenario->tiers) {
        check_root_alone(rank);
        return;
      }
      check_final_state(rank, has_had_other_job_);
    });
    run_to_end();
  }

  void inflict_damage(const Act& act) {
    if (act.damage == Damage::None || world_.ledger.damaged_step() || !world_.violation().empty())
      return;
    const JobPlan alone{.hosts = {0}};
    launch_job(world_, "vandal", alone, fresh_keys_.emplace_back(), 0s, [&](Rank& /*rank*/) {
      if (!world_.scenario->tiers) {
        damage_latest_step(world_, act.damage);
        return;
      }
      rot_step(world_, act.job.hosts.front(), Tier::Local);
      world_.has_local_damage = true;
      world_.tier_ledger.note_local_damage();
    });
    run_to_end();
  }

  void run_to_end() {
    chaos_->scheduler().run();
    for (const Process& process : chaos_->scheduler().processes()) {
      if (process.has_hung) world_.report(process.name + " hangs past its deadline");
    }
  }

  World world_;
  Chaos* chaos_;
  bool is_scripted_;
  bool has_had_other_job_ = false;
  Network::Keys job_keys_;
  std::deque<Network::Keys> fresh_keys_;
};

}  // namespace

RunResult run(const Scenario& scenario, std::uint64_t seed, const Script& script,
              Counters& counters, std::ostream* trace) {
  if (trace != nullptr) *trace << scenario.describe() << '\n';
  Chaos chaos(Dice(seed), script, counters, trace);
  Director director(scenario, chaos, script.has_value());
  const World& world = director.play();
  return {world.violation(), chaos.trace().hash(), chaos.exposed_operations(), world.worst_overrun,
          chaos.has_met_cues()};
}

}  // namespace shardkeep::simulation
