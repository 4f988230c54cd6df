#include "trainer.h"

#include "engine/catalog.h"

namespace shardkeep::simulation {
namespace {

class Trainer {
 public:
  Trainer(Rank& rank, const Training& training)
      : rank_(&rank), world_(&rank.world()), training_(&training), model_(rank.make_model()) {
    if (const auto style = world_->scenario->style) {
      catalog_.emplace(
          *style, Retention{.last = world_->scenario->keep, .by_time = style == StepStyle::Xla});
    }
  }

  void run() {
    std::int64_t step = 0;
    if (catalog_) {
      const auto failure =
          rank_->call("scan", 0, [&](Session& session) { catalog_->scan(session, rank_->root()); });
      if (failure) {
        require_cause(*failure);
        return;
      }
      const std::vector<std::int64_t> steps = catalog_->steps();
      step = steps.empty() ? 1 : steps.back() + (rank_->plan().repeats_step ? 0 : 1);
    }
    for (int made = 0; made < rank_->plan().saves; ++made) {
      if (rank_->number() == 0) training_->before_save(made);
      save(training_->last_version + made + 1, catalog_ ? step + made : 0);
    }
  }

 private:
  void save(int version, std::int64_t step) {
    Chaos& chaos = *world_->chaos;
    world_->ledger.begin(version, {training_->act, chaos.scheduler().process().job, step});
    model_.fill(version);
    std::string id;
    const auto failure =
        rank_->call("save", step, [&](Session& session) { id = write(session, step); });
    if (failure) {
      require_cause(*failure);
    } else if (world_->ledger.acknowledge(version, id)) {
      chaos.count(Event::Acknowledged);
    }
  }

  /// Makes the calls that the Python layer makes, and returns the id of the save.
  std::string write(Session& session, std::int64_t step) {
    SaveOptions options{.plans = plans_, .copies = world_->scenario->copies, .block_bytes = 16};
    if (rank_->plan().has_lanes) {
      options.piece_bytes = options.bytes_per_lane = 32;
      options.threads = 4;
    }
    if (catalog_) options.label = StepLabel{step, catalog_->admit(step, std::nullopt)};
    Save save(session, rank_->directory(step), model_.state(), &model_, options);
    SaveResult saved;
    const auto complete = [&] {
      if (catalog_) catalog_->require_no_rival(session, rank_->root(), step);
      saved = save.write_and_commit();
      if (catalog_) catalog_->settle(session, rank_->root(), step, saved);
    };
    if (rank_->plan().saves_in_background) {
      world_->chaos->count(Event::BackgroundSave);
      save.take_snapshot(false);
      save.finish_snapshot();
      model_.fill(0);  // training goes on
      session.ignore_interrupts();
      Workers(1, 1, [&](const Workers::Context& /*context*/) { complete(); }).wait([] {});
    } else {
      complete();
    }
    return saved.plan->id;
  }

  void require_cause(const Error& failure) {
    const bool has_lost = training_->has_rival && (mentions(failure, "another job saved") ||
                                                   mentions(failure, "another manager"));
    if (has_lost) world_->chaos->count(Event::LostRace);
    // A rival may also prune a step, or be hidden by a stale listing.
    const Scenario& scenario = *world_->scenario;
    const bool may_be_unnamed =
        training_->has_rival && (scenario.style || scenario.listing_life > Time(0));
    if (!world_->chaos->has_struck() && !has_lost && !may_be_unnamed) {
      world_->report(concat("a call failed without a fault: ", failure.what()));
    }
  }

  Rank* rank_;
  World* world_;
  const Training* training_;
  Model model_;
  std::shared_ptr<PlanCache> plans_ = std::make_shared<PlanCache>();
  std::optional<Catalog> catalog_;
};

}  // namespace

void train(Rank& rank, const Training& training) { Trainer(rank, training).run(); }

}  // namespace shardkeep::simulation
