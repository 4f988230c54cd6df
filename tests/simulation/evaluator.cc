// Follows a run through the core's Manager, and checks each step that it gets against the ledger.
#include "evaluator.h"

#include <algorithm>

#include "loader.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// How long the evaluator waits for a new step before it ends.
constexpr Time kPatience = 150ms;

/// Gives the loaded step its version as a metric, pins it if `pins`, and tells the ledger of both.
void record_evaluation(const Rank& rank, Manager& manager, const Ledger::Loaded& loaded,
                       bool pins) {
  World& world = rank.world();
  const int version = loaded.version.value_or(0);
  if (manager.set_metric(loaded.step, version) && rank.number() == 0) {
    world.ledger.at(version).metric = version;
    world.chaos->count(Event::LateMetric);
  }
  if (!pins) return;
  try {
    manager.set_pinned(loaded.step, true);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::Stale || error.code() == ErrorCode::NoCheckpoint) {
      return;  // retention has deleted the step first
    }
    throw;
  }
  // The pin is on whichever save the step has now.
  const History history = manager.history(/*is_fresh=*/false);
  const Step* pinned = history.find(loaded.step);
  if (pinned == nullptr) {
    world.report(concat("step ", loaded.step, " was pinned, although it had been deleted"));
    return;
  }
  if (rank.number() != 0 || pinned->record.id != loaded.id) return;
  world.ledger.at(version).is_pinned = true;
  world.chaos->count(Event::Pinned);
}

}  // namespace

void evaluate(Rank& rank, const Ledger& earlier) {
  World& world = rank.world();
  std::optional<Error> failure;
  const auto manager = rank.open_manager({}, failure);
  Follower follower{.patience = kPatience, .falls_back = true};
  for (bool pins = rank.plan().pins; manager && !failure;) {
    Ledger::Loaded loaded;
    std::optional<Restored> next;
    failure = rank.attempt("follow", 2 * kRestoreTimeouts,
                           [&] { next = manager->follow(follower, loader_into(rank, loaded)); });
    const bool may_be_damaged = world.ledger.damaged_step() || !world.owes_readers();
    const auto tells_of_damage = [](const std::string& warning) {
      return warning.starts_with("passed over");
    };
    if (std::ranges::any_of(manager->take_warnings(), tells_of_damage) && !may_be_damaged) {
      world.report("an evaluator took a step that was deleted for a damaged one");
    }
    if (!next && (failure || !follower.pause)) break;
    if (!next) {
      world.chaos->scheduler().pass(follower.pause.value_or(Time(0)));
      continue;
    }
    const std::string violation = world.ledger.judge_load(loaded, earlier);
    world.report(violation);
    if (!violation.empty()) return;
    if (rank.number() == 0) world.chaos->count(Event::Followed);
    failure = rank.attempt("evaluate", 2, [&] {
      record_evaluation(rank, *manager, loaded, std::exchange(pins, false));
    });
  }
  if (failure && world.owes_readers()) {
    world.report(concat("an evaluator failed: ", failure->what()));
  }
}

}  // namespace shardkeep::simulation
