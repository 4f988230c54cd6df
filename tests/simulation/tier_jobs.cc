#include "tier_jobs.h"

#include "loader.h"
#include "model_save.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// How many timeouts a call may take that drains, or that tries several steps in both tiers.
constexpr int kTierTimeouts = 12;
/// No save to the local tier takes so long, unless it meets a fault or waits for the root.
constexpr Time kStall = 1500ms;

/// Whether a restore may refuse: it has lost the only steps, or all of the line that it is on.
bool may_find_nothing_to_restore(const World& world, const Error& failure, bool has_local_tier) {
  const TierLedger& ledger = world.tier_ledger;
  const bool has_lost = ledger.has_lost_anything() || !has_local_tier;
  return (has_lost && ledger.has_rollbacks() && mentions(failure, "were abandoned")) ||
         (world.has_local_damage && mentions(failure, "no step can be loaded") &&
          (!ledger.owes_anything_in_root() || ledger.has_rollbacks()));
}

class TierTrainer {
 public:
  TierTrainer(Rank& rank, const Training& training)
      : rank_(&rank),
        world_(&rank.world()),
        ledger_(&world_->tier_ledger),
        plan_(&rank.plan()),
        training_(&training),
        job_(world_->chaos->scheduler().process().job),
        model_(rank.make_model()) {}

  void run() {
    std::optional<Error> failure;
    open_manager(failure);
    std::int64_t step = 1;
    if (manager_) failure = rank_->attempt("restore", kTierTimeouts, [&] { step = resume(); });
    if (failure) {
      if (!may_find_nothing_to_restore(*world_, *failure, true)) require_cause(*failure);
      return;
    }
    if (!begin_training(step)) return;
    for (int made = 0; made < plan_->saves && !manager_->should_stop(); ++made, ++step) {
      if (rank_->number() == 0) training_->before_save(made);
      if (plan_->preemption == std::pair(rank_->number(), made)) manager_->note_preemption();
      Scheduler& scheduler = world_->chaos->scheduler();
      scheduler.pass(Dice(scheduler.random()).below(plan_->longest_step.value_or(1ms)));
      save(training_->last_version + made + 1, step);
    }
    if (plan_->drains_at_end) drain();
  }

 private:
  void open_manager(std::optional<Error>& failure) {
    manager_ =
        rank_->open_manager({.every_steps = world_->scenario->tiers.value_or(TierPlan{}).root_every,
                             .expects_notice = plan_->preemption.has_value(),
                             .local_every_steps = 1},
                            failure, /*has_local_tier=*/true);
  }

  /// Restores the latest step, and then any other that the plan asks for. Returns the step to
  /// train.
  std::int64_t resume() {
    Ledger::Loaded loaded;
    Tier source = Tier::Root;
    const auto load = [&](std::int64_t step, const auto& session, const auto& directory,
                          Tier tier) {
      loaded = load_model(*rank_, *session, *directory, step);
      world_->report(ledger_->judge_load(step, loaded.version));
      source = tier;
    };
    const bool was_local = ledger_->has_latest_locally();
    const bool has_restored = manager_->restore({.may_be_new = true}, load).has_value();
    position_ = parent_ = loaded.version.value_or(0);
    if (!world_->has_had_stragglers()) judge_restart(was_local, source);
    if (!has_restored) return 1;

    const History history = manager_->history(/*is_fresh=*/false);
    const std::vector<std::int64_t> steps = history.listed();
    if (plan_->goes_back > 0 && steps.size() > 1 && !world_->has_local_damage) {
      const auto latest = std::ranges::find(steps, loaded.step) - steps.begin();
      const auto place = (latest + (2 * std::ssize(steps)) - plan_->goes_back) % std::ssize(steps);
      if (place > latest) {  // a manager that has been at the latest would take it for a mere read
        std::optional<Error> failure;
        open_manager(failure);
        if (failure) throw Error(*failure);
      }
      manager_->restore({.step = {StepChoice::Kind::Numbered, steps[place]}}, load);
      is_going_back_ = place != latest;
      position_ = parent_ = loaded.version.value_or(0);
    }
    return loaded.step + (plan_->repeats_step && !is_going_back_ ? 0 : 1);
  }

  void judge_restart(bool was_local, Tier source) {
    world_->report(ledger_->judge_restart(position_, /*has_local_tier=*/true));
    if (position_ == 0) return;
    world_->chaos->count(source == Tier::Local ? Event::RestoredLocally : Event::RestoredFromRoot);
    if (was_local && source != Tier::Local && !world_->chaos->has_struck()) {
      world_->report("a step was read from the root, although the local tier had it");
    }
    for (const std::string& warning : manager_->take_warnings()) {
      if (mentions(Error(warning), "was replaced")) world_->chaos->count(Event::Mended);
    }
  }

  /// The first step after a restore records a rollback, and resumes a drain.
  bool begin_training(std::int64_t step) {
    if (is_going_back_) ledger_->begin_rollback(job_, position_);
    if (const auto failure = rank_->attempt("step", 3, [&] { manager_->should_save(step); })) {
      require_cause(*failure);
      return false;
    }
    if (!is_going_back_) return true;
    ledger_->acknowledge_rollback(job_);
    world_->chaos->count(Event::TierRollback);
    return true;
  }

  void save(int version, std::int64_t step) {
    const std::set<int> hosts(plan_->hosts.begin(), plan_->hosts.end());
    ledger_->begin_save(version, step, std::exchange(parent_, version),
                        std::min(world_->scenario->copies, static_cast<int>(hosts.size())));
    versions_[step] = version;
    model_.fill(version);
    const Time start = world_->chaos->scheduler().now();
    const auto failure = rank_->attempt("save", kTierTimeouts, [&] {
      save_step(*manager_, step, {.model = &model_, .rank = rank_, .plans = plans_}, thread_);
    });
    if (failure) {
      require_cause(*failure);
      return;
    }
    position_ = version;
    ledger_->acknowledge_save(version);
    if (manager_->should_stop()) {
      ledger_->acknowledge_drain(version);
      return;
    }
    if (world_->chaos->scheduler().now() - start > kStall && !world_->chaos->has_paused()) {
      world_->report("a save to the local tier has waited for the root");
    }
    // What the caller is shown as drained must be.
    const auto drained = manager_->history(/*is_fresh=*/false).latest_in_root();
    const bool is_repeated = plan_->repeats_step && drained == versions_.begin()->first;
    if (drained && versions_.contains(*drained) && !is_repeated && !has_failed_) {
      ledger_->acknowledge_drain(versions_.at(*drained));
      world_->chaos->count(Event::SeenDrained);
    }
  }

  void drain() {
    if (const auto failure = rank_->attempt("drain", kTierTimeouts, [&] { manager_->drain(); })) {
      world_->chaos->count(Event::FailedDrain);
      require_cause(*failure);
      return;
    }
    if (position_ == 0) return;
    ledger_->acknowledge_drain(position_);
    if (is_going_back_) ledger_->acknowledge_drained_rollback(job_);
    world_->chaos->count(Event::Drained);

    const std::int64_t milestone = world_->scenario->tiers.value_or(TierPlan{}).keep_every;
    if (milestone == 0 || ledger_->has_lost_anything() || ledger_->has_rollbacks() ||
        world_->has_had_stragglers()) {
      return;
    }
    const History history = manager_->history(/*is_fresh=*/false);
    for (const std::int64_t step : ledger_->steps_up_to(position_)) {
      if (step % milestone == 0 &&
          (history.find(step) == nullptr || !history.find(step)->is_in_root))
        world_->report(concat("step ", step, " should be kept for good, but was never drained"));
    }
  }

  void require_cause(const Error& failure) {
    has_failed_ = true;
    const TierPlan tiers = world_->scenario->tiers.value_or(TierPlan{});
    const bool is_full = mentions(failure, "local directory is too small");
    if (is_full) world_->chaos->count(Event::FullLocalDisk);
    const bool has_cause =
        world_->chaos->has_struck() || world_->has_had_stragglers() ||
        (is_full && tiers.local_room < tiers.local_keep + 2) ||
        (plan_->root_outage > world_->scenario->timeout / 2 &&
         (mentions(failure, "only in the local tier") || mentions(failure, "to reach"))) ||
        (world_->has_local_damage && mentions(failure, "checksum"));
    if (!has_cause) world_->report(concat("a call failed without a fault: ", failure.what()));
  }

  Rank* rank_;
  World* world_;
  TierLedger* ledger_;
  const JobPlan* plan_;
  const Training* training_;
  int job_;
  Model model_;
  std::shared_ptr<PlanCache> plans_ = std::make_shared<PlanCache>();
  /// The version that the model was last restored from or saved as, and the same counting failures.
  int position_ = 0;
  int parent_ = 0;
  /// The version of each step that this job has begun to save.
  std::map<std::int64_t, int> versions_;
  bool is_going_back_ = false;
  bool has_failed_ = false;
  std::shared_ptr<Manager> manager_;
  std::unique_ptr<Workers> thread_;  // last, so that it ends before the rest goes
};

}  // namespace

void train_on_tiers(Rank& rank, const Training& training) { TierTrainer(rank, training).run(); }

void check_root_alone(Rank& rank) {
  World& world = rank.world();
  std::optional<Error> failure;
  const auto manager = rank.open_manager({}, failure);
  if (failure) {
    world.report(failure->what());
    return;
  }
  Ledger::Loaded loaded;
  failure = rank.attempt("restore", kRestoreTimeouts, [&] {
    manager->restore({.may_be_new = true}, loader_into(rank, loaded));
  });
  // A request that lands late may bring back the manifest of a step that is deleted.
  if (world.has_had_stragglers() && failure) return;
  if (failure && !may_find_nothing_to_restore(world, *failure, /*has_local_tier=*/false)) {
    world.report(concat("a restart from the root failed: ", failure->what()));
  }
  if (!failure && !world.has_had_stragglers()) {
    world.report(world.tier_ledger.judge_restart(loaded.version.value_or(0), false));
  }
  const History history = manager->history(/*is_fresh=*/false);
  for (const std::int64_t step : history.listed()) {
    failure = rank.call("load", step, [&](Session& session) {
      loaded = load_model(rank, session, rank.directory(step), step);
    });
    if (!failure) world.report(world.tier_ledger.judge_load(step, loaded.version));
    if (failure && !world.has_had_stragglers()) {
      world.report(concat("a step in the root cannot be loaded: ", failure->what()));
    }
  }
  check_shared_files(rank, history);
}

}  // namespace shardkeep::simulation
