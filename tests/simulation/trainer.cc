#include "trainer.h"

#include "loader.h"
#include "model_save.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

constexpr int kMostSteps = 8;
constexpr Time kLongestStep = 3ms;

class Trainer {
 public:
  Trainer(Rank& rank, const Training& training)
      : rank_(&rank),
        world_(&rank.world()),
        plan_(&rank.plan()),
        training_(&training),
        job_(world_->chaos->scheduler().process().job),
        model_(rank.make_model()) {}

  /// Each save goes to the one path.
  void overwrite() {
    for (int made = 0; made < plan_->saves; ++made) {
      if (rank_->number() == 0) training_->before_save(made);
      save(training_->last_version + made + 1, 0, [&] { return save_to_root(); });
    }
  }

  void manage() {
    std::optional<Error> failure;
    manager_ = rank_->open_manager(
        {.every_steps = plan_->every, .expects_notice = plan_->preemption.has_value()}, failure);
    std::int64_t first = 1;
    if (manager_) failure = rank_->attempt("restore", kRestoreTimeouts, [&] { first = resume(); });
    if (failure) {
      require_cause(*failure);
      return;
    }
    std::int64_t stop = -1;
    for (int made = 0, count = 0; count < kMostSteps && stop < 0; ++count) {
      if (count > 0 && made >= plan_->saves && !plan_->preemption) break;
      if (plan_->preemption == std::pair(rank_->number(), count)) manager_->note_preemption();
      if (plan_->preemption || plan_->longest_step) compute();
      const std::int64_t step = first + count;
      const auto is_due = ask_schedule(step);
      if (!is_due) return;
      if (!*is_due) continue;
      if (rank_->number() == 0) training_->before_save(made);
      ++made;
      save(training_->last_version + count + 1, step,
           [&] { return save_step(*manager_, step, source(), thread_); });
      if (manager_->should_stop()) stop = step;
    }
    if (plan_->preemption) world_->stops[job_].insert(stop);
  }

 private:
  /// Restores the step that the plan asks for, and returns the first to train.
  std::int64_t resume() {
    const History before = manager_->history(/*is_fresh=*/false);
    const std::vector<std::int64_t> steps = before.listed();
    if (world_->scenario->style == StepStyle::Xla) {
      return steps.empty() ? 1 : steps.back() + (plan_->repeats_step ? 0 : 1);
    }
    RestoreRequest request{.falls_back = true, .may_be_new = true};
    if (plan_->goes_back > 0 && steps.size() > 1) {
      const auto latest = std::ranges::find(steps, before.newest_first().at(0)) - steps.begin();
      const auto place = (latest + (2 * std::ssize(steps)) - plan_->goes_back) % std::ssize(steps);
      request.step = {StepChoice::Kind::Numbered, steps[place]};
    }
    Ledger::Loaded loaded;
    if (!manager_->restore(request, loader_into(*rank_, loaded))) return 1;
    has_fallen_back_ = !manager_->take_warnings().empty();
    if (has_fallen_back_) world_->chaos->count(Event::FellBack);
    parent_ = loaded.version.value_or(0);
    is_going_back_ = manager_->history(/*is_fresh=*/false).newest_first().at(0) != loaded.step;
    return loaded.step + (plan_->repeats_step ? 0 : plan_->leap);
  }

  /// The ranks take their own time over a step, and so drift apart.
  void compute() {
    Scheduler& scheduler = world_->chaos->scheduler();
    scheduler.pass(Dice(scheduler.random()).below(plan_->longest_step.value_or(kLongestStep)));
  }

  /// Whether the step is due. Nothing if the ranks cannot agree, which ends the job.
  std::optional<bool> ask_schedule(std::int64_t step) {
    if (is_going_back_) world_->ledger.begin_rollback(job_, parent_);
    bool is_due = false;
    if (const auto failure =
            rank_->attempt("step", 2, [&] { is_due = manager_->should_save(step); })) {
      require_cause(*failure);
      return std::nullopt;
    }
    if (std::exchange(is_going_back_, false) && world_->ledger.acknowledge_rollback(job_)) {
      world_->chaos->count(Event::Rollback);
    }
    if (has_fallen_back_ && !world_->chaos->has_struck()) world_->ledger.note_damage_found();
    return is_due;
  }

  /// `write` returns the id of the save.
  void save(int version, std::int64_t step, const std::function<std::string()>& write) {
    world_->ledger.begin(version, {training_->act, job_, step, std::exchange(parent_, version)});
    model_.fill(version);
    if (plan_->saves_in_background) world_->chaos->count(Event::BackgroundSave);
    std::string id;
    if (const auto failure = rank_->attempt("save", 1, [&] { id = write(); })) {
      require_cause(*failure);
    } else if (world_->ledger.acknowledge(version, id)) {
      world_->chaos->count(Event::Acknowledged);
    }
  }

  [[nodiscard]] SaveSource source() { return {.model = &model_, .rank = rank_, .plans = plans_}; }

  std::string save_to_root() {
    SaveResult saved;
    rank_->run_session("save", 0, [&](Session& session) {
      Save save(session, rank_->root(), model_.state(), &model_, source().options());
      if (!plan_->saves_in_background) {
        saved = save.write_and_commit();
        return;
      }
      save.take_snapshot(false);
      save.finish_snapshot();
      model_.fill(0);  // training goes on
      session.ignore_interrupts();
      Workers(1, 1, [&](const Workers::Context& /*context*/) {
        saved = save.write_and_commit();
      }).wait([] {});
    });
    return saved.plan->id;
  }

  void require_cause(const Error& failure) {
    const bool has_lost = training_->has_other_job && (mentions(failure, "another job saved") ||
                                                       mentions(failure, "another manager"));
    if (has_lost) world_->chaos->count(Event::LostRace);
    // Another job may also prune a step, or be hidden by a stale listing.
    const Scenario& scenario = *world_->scenario;
    const bool may_be_unnamed =
        training_->has_other_job && (scenario.style || scenario.listing_life > Time(0));
    const bool is_refused =
        mentions(failure, "is pinned") ||
        (world_->ledger.damaged_step() && mentions(failure, "no step can be loaded")) ||
        // A request of an earlier job has landed since, or brought back a pruned step's manifest.
        (scenario.style && world_->has_had_stragglers());
    if (!world_->chaos->has_struck() && !has_lost && !may_be_unnamed && !is_refused) {
      world_->report(concat("a call failed without a fault: ", failure.what()));
    }
  }

  Rank* rank_;
  World* world_;
  const JobPlan* plan_;
  const Training* training_;
  int job_;
  Model model_;
  std::shared_ptr<PlanCache> plans_ = std::make_shared<PlanCache>();
  /// The version that the model was last restored from or saved as.
  int parent_ = 0;
  bool is_going_back_ = false;
  bool has_fallen_back_ = false;
  std::shared_ptr<Manager> manager_;
  std::unique_ptr<Workers> thread_;  // last, so that it ends before the rest goes
};

}  // namespace

void train(Rank& rank, const Training& training) {
  Trainer trainer(rank, training);
  if (rank.world().scenario->style) {
    trainer.manage();
  } else {
    trainer.overwrite();
  }
}

}  // namespace shardkeep::simulation
