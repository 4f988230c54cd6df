#include "model_save.h"

namespace shardkeep::simulation {
namespace {

/// The simulation's part of a Manager's save.
class ModelSave final : public SaveJob {
 public:
  ModelSave(Model& model, SaveOptions options, std::unique_ptr<Workers>& thread)
      : model_(&model), options_(std::move(options)), thread_(&thread) {}

  Planned plan(const std::shared_ptr<Session>& session, const std::shared_ptr<Store>& directory,
               const std::optional<Stability>& stability) override {
    options_.stability = stability;
    save_ = std::make_unique<Save>(*session, *directory, model_->state(), model_, options_);
    return {save_.get()};
  }
  void take_snapshot() override { save_->take_snapshot(false); }
  void launch(std::function<void()> work) override {
    *thread_ = std::make_unique<Workers>(
        1, 1, [work = std::move(work)](const Workers::Context&) { work(); });
  }
  void finish_snapshot() override { save_->finish_snapshot(); }
  void end(const SaveOutcome& ended) override { outcome = ended; }
  void report() override {}
  bool take_unseen_failure() override { return true; }

  /// How a save in the background has ended.
  SaveOutcome outcome;

 private:
  Model* model_;
  SaveOptions options_;
  std::unique_ptr<Workers>* thread_;
  std::unique_ptr<Save> save_;
};

}  // namespace

SaveOptions SaveSource::options() const {
  SaveOptions options{.plans = plans, .copies = rank->world().scenario->copies, .block_bytes = 16};
  if (rank->plan().has_lanes) {
    options.piece_bytes = options.bytes_per_lane = 32;
    options.threads = 4;
  }
  return options;
}

std::string save_step(Manager& manager, std::int64_t step, const SaveSource& source,
                      std::unique_ptr<Workers>& thread) {
  const auto job = std::make_shared<ModelSave>(*source.model, source.options(), thread);
  SaveOutcome outcome =
      manager.save(step, {.is_in_background = source.rank->plan().saves_in_background}, job)
          .value_or(SaveOutcome{});
  if (outcome.id.empty()) {
    source.model->fill(0);  // training goes on
    thread->wait([] {});
    manager.wait();
    outcome = job->outcome;
  }
  if (outcome.totals.reused_bytes > 0) source.rank->world().chaos->count(Event::Reused);
  return outcome.id;
}

}  // namespace shardkeep::simulation
