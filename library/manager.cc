#include "shardkeep/manager.h"

#include <array>
#include <iostream>
#include <mutex>

#include "collective.h"
#include "describe.h"
#include "errors.h"
#include "manager/manager.h"
#include "store/directory_store.h"

namespace shardkeep {
// These types are members of CheckpointManager::Parts, so they cannot be private to this file.
// NOLINTBEGIN(misc-use-internal-linkage)
namespace library_manager {

/// Gives a snapshot its memory. The tensors lie in host memory, so nothing needs staging.
class HostStager final : public Stager {
 public:
  std::byte* reserve(std::int64_t bytes) override {
    if (!memory_ || memory_->size() < bytes) memory_.emplace(bytes);
    return memory_->data();
  }
  void extract(const std::vector<Extract>& /*extracts*/, std::int64_t /*spare_bytes*/) override {}
  void stage(const std::vector<StagedSlice*>& /*batch*/, const RingPlace& /*place*/) override {}
  void release(const std::vector<StagedSlice*>& /*batch*/) override {}
  std::vector<BlockSums> sum_blocks(const std::vector<int>& /*arrays*/) override { return {}; }

 private:
  std::optional<Buffer> memory_;  // kept from one save to the next, as new pages are slow
};

/// What the saves of one manager share.
struct Background {
  SaveOptions options;
  std::function<void(const std::string&)> log_failure;
  HostStager stager = {};
  std::mutex mutex = {};  // for the warnings
  std::vector<std::string> warnings = {};
  std::unique_ptr<ThreadSet> thread = {};  // last, so that it ends before the rest goes

  void warn(const std::vector<std::string>& more) {
    const std::scoped_lock lock(mutex);
    warnings.insert(warnings.end(), more.begin(), more.end());
  }
};

}  // namespace library_manager
// NOLINTEND(misc-use-internal-linkage)

using library_manager::Background;

namespace {

/// The library's part of saving one step.
class TensorsSave final : public SaveJob {
 public:
  TensorsSave(Background& background, const Tensors& tensors, std::optional<double> metric)
      : background_(&background), tensors_(&tensors), metric_(metric) {}

  Planned plan(const std::shared_ptr<Session>& session, const std::shared_ptr<Store>& directory,
               const std::optional<Stability>& stability) override {
    state_ = state_of(*tensors_, /*for_load=*/false);
    SaveOptions options = background_->options;
    options.stability = stability;
    save_ = std::make_unique<Save>(*session, *directory, state_, &background_->stager, options);
    return {save_.get(), metric_};
  }
  void take_snapshot() override { save_->take_snapshot(/*overlaps=*/false); }
  void launch(std::function<void()> work) override {
    background_->thread = Threads::current().make_thread_set();
    background_->thread->start(std::move(work));
  }
  void finish_snapshot() override { save_->finish_snapshot(); }
  void end(const SaveOutcome& outcome) override {
    background_->warn(outcome.warnings);
    if (outcome.failure) failure_ = concat("a background save failed: ", outcome.failure->what());
  }
  void report() override {
    if (failure_.empty()) return;
    if (background_->log_failure) {
      background_->log_failure(failure_);
    } else {
      std::cerr << "shardkeep: " + failure_ + "\n";
    }
  }
  /// The manager's own methods are the only way to hear of it.
  bool take_unseen_failure() override { return true; }

 private:
  Background* background_;
  const Tensors* tensors_;
  std::optional<double> metric_;
  std::string failure_;
  State state_;
  std::unique_ptr<Save> save_;
};

auto as_public_errors(auto work) {
  try {
    return work();
  } catch (const Error& error) {
    throw to_public(error);
  }
}

void require_step_number(std::int64_t step) {
  if (!parse_step(std::to_string(step)))
    fail(ErrorCode::Usage, "a step has 1 to 18 digits and no sign, not ", step);
}

ManagerOptions core_options(const RunOptions& run, const std::string& typed,
                            const std::string& root) {
  if (std::min({run.keep, run.keep_every, run.keep_best, run.every}) < 0) {
    fail(ErrorCode::Usage, "keep, keep_every, keep_best and every cannot be negative");
  }
  if (run.keep == 0 && (run.keep_every > 0 || run.keep_best > 0)) {
    fail(ErrorCode::Usage, "keep_every and keep_best add to keep; set that too, at least to 1");
  }
  constexpr std::array kRankings{Ranking::Default, Ranking::Lowest, Ranking::Highest};
  return {.typed_root = typed,
          .resolved_root = root,
          .open_store = [root](const std::string& name) -> std::shared_ptr<Store> {
            return make_directory_store(name.empty() ? root : root + "/" + name);
          },
          .session = Collective::session_options(run.options),
          .retention = {.last = run.keep, .every = run.keep_every, .best = run.keep_best},
          .ranking = kRankings.at(static_cast<std::size_t>(run.best)),
          .schedule = {.every_steps = run.every}};
}

}  // namespace

struct CheckpointManager::Parts {
  Rank rank;  // it keeps the group alive
  Options options;
  std::shared_ptr<Manager> manager = nullptr;
  Background background;
};

CheckpointManager::CheckpointManager(const std::filesystem::path& root, const RunOptions& options,
                                     const Rank& rank)
    : parts_(new Parts{
          .rank = rank,
          .options = options.options,
          .background = {{.memory = options.options.memory, .plans = std::make_shared<PlanCache>()},
                         options.log_failure}}) {
  Collective::run(
      "open a manager on", root, rank, options.options, [&](Session& session, Store& store) {
        parts_->manager = std::make_shared<Manager>(session, Collective::group_of(rank),
                                                    core_options(options, root, store.path_of("")));
      });
}

CheckpointManager::~CheckpointManager() = default;

bool CheckpointManager::save(std::int64_t step, const Tensors& tensors,
                             std::optional<double> metric, bool force) {
  return as_public_errors([&] {
    require_step_number(step);
    const auto job = std::make_shared<TensorsSave>(parts_->background, tensors, metric);
    const auto so_far = parts_->manager->save(step, {.is_forced = force}, job);
    if (so_far) parts_->background.warn(so_far->warnings);
    return so_far.has_value();
  });
}

void CheckpointManager::wait() {
  as_public_errors([&] { parts_->manager->wait(); });
}

std::optional<std::int64_t> CheckpointManager::restore(const Tensors& into,
                                                       const RestoreOptions& options) {
  RestoreRequest request{.falls_back = options.fall_back, .may_be_new = options.missing_ok};
  if (options.step) request.step = {StepChoice::Kind::Numbered, *options.step};
  const auto load = [&](std::int64_t /*step*/, const auto& session, const auto& directory,
                        Tier /*tier*/) {
    fill_tensors(*session, *directory, resolve_checkpoint(*session, *directory, Prefer::Checkpoint),
                 into, parts_->options);
  };
  const auto restored = as_public_errors([&] { return parts_->manager->restore(request, load); });
  return restored ? std::optional(restored->step) : std::nullopt;
}

void CheckpointManager::pin(std::int64_t step) {
  as_public_errors([&] { parts_->manager->set_pinned(step, true); });
}

void CheckpointManager::unpin(std::int64_t step) {
  as_public_errors([&] { parts_->manager->set_pinned(step, false); });
}

void CheckpointManager::remove(std::int64_t step) {
  as_public_errors([&] { parts_->manager->remove(step); });
}

bool CheckpointManager::set_metric(std::int64_t step, double metric) {
  return as_public_errors([&] { return parts_->manager->set_metric(step, metric); });
}

std::vector<std::int64_t> CheckpointManager::steps() {
  return as_public_errors([&] { return parts_->manager->history(/*is_fresh=*/true).listed(); });
}

std::optional<std::int64_t> CheckpointManager::latest_step() {
  return as_public_errors([&] { return parts_->manager->history(/*is_fresh=*/true).latest(); });
}

std::optional<std::int64_t> CheckpointManager::best_step() {
  const auto best =
      as_public_errors([&] { return parts_->manager->history(/*is_fresh=*/true).best_first(); });
  return best.empty() ? std::nullopt : std::optional(best.front());
}

std::vector<std::string> CheckpointManager::take_warnings() {
  Background& background = parts_->background;
  background.warn(parts_->manager->take_warnings());
  const std::scoped_lock lock(background.mutex);
  return std::exchange(background.warnings, {});
}

}  // namespace shardkeep
