#include "loader.h"

#include "engine/catalog.h"
#include "engine/checkpoint.h"
#include "format/dcp_index.h"

namespace shardkeep::simulation {
namespace {

using Steps = std::vector<std::int64_t>;

std::optional<Error> list_steps(Rank& rank, Steps& steps) {
  const std::optional<StepStyle> style = rank.world().scenario->style;
  if (!style) {
    steps = {0};
    return std::nullopt;
  }
  return rank.call("scan", 0, [&](Session& session) {
    Catalog catalog(*style, {});
    catalog.scan(session, rank.root());
    steps = catalog.steps();
  });
}

std::optional<Error> load(Rank& rank, Ledger::Loaded& loaded) {
  return rank.call("load", loaded.step, [&](Session& session) {
    Store& store = rank.directory(loaded.step);
    const Model model = rank.make_model();
    Checkpoint checkpoint(store, survey(session, store));
    const State& state = model.state();
    Destinations destinations{state.arrays, std::vector<int>(state.arrays.size())};
    Verdict verdict;
    for (const ResultNode& found : checkpoint.match(session, state, {}, verdict)) {
      if (found.target > 0) destinations.sources[found.target - 1] = found.node.array;
    }
    checkpoint.read(session, destinations, nullptr, 16 * limits::kMiB);
    loaded.id = checkpoint.manifest().id;
    loaded.version = model.version();
  });
}

bool finds_nothing(const Error& failure) {
  return failure.cause() == Cause::Unfinished || mentions(failure, "no such directory") ||
         mentions(failure, "holds no checkpoint");
}

/// Stock readers go by .metadata alone.
void judge_dcp_index(Rank& rank, const Ledger::Loaded& loaded) {
  World& world = rank.world();
  if (world.has_lost_disk(rank.host()) || world.has_had_stragglers()) return;
  const auto head = read_file(rank.directory(loaded.step), kDcpIndexName, kDcpIndexHeadBytes);
  if (dcp_index_owner(head.value_or("")) != loaded.id) {
    world.report(".metadata does not name the last save, which was acknowledged");
  }
}

void judge_step(Rank& rank, std::int64_t step, bool is_newest) {
  World& world = rank.world();
  Ledger::Loaded loaded{step, "", {}};
  if (const auto failure = load(rank, loaded)) {
    if (world.scenario->style || world.ledger.owes_anything() || !finds_nothing(*failure)) {
      world.report(concat("a load failed: ", failure->what()));
    }
    return;
  }
  const std::string violation = world.ledger.judge_load(loaded, world.ledger);
  world.report(violation);
  if (!violation.empty() || !loaded.version) return;
  if (rank.number() == 0) world.ledger.count_load(*loaded.version, world.chaos->counters());
  // Of an older step, .metadata is the first thing that pruning takes.
  if (is_newest && world.ledger.is_last_word(*loaded.version)) judge_dcp_index(rank, loaded);
}

}  // namespace

void read_beside(Rank& rank, const Ledger& earlier) {
  World& world = rank.world();
  Steps steps;
  if (list_steps(rank, steps) || steps.empty()) return;
  Ledger::Loaded loaded{steps.back(), "", {}};
  const auto failure = load(rank, loaded);
  if (!failure) {
    world.report(world.ledger.judge_load(loaded, earlier));
  } else if (mentions(*failure, "load it again")) {
    world.chaos->count(Event::Overtaken);
  } else if (!world.chaos->has_struck() && !world.scenario->style && earlier.owes_anything()) {
    world.report(concat("a reader failed without saying that it was overtaken: ", failure->what()));
  }
}

void judge(Rank& rank, bool has_had_rival) {
  World& world = rank.world();
  Steps steps;
  if (const auto failure = list_steps(rank, steps)) world.report(failure->what());
  if (world.scenario->style && rank.number() == 0) {
    world.report(world.ledger.judge_steps(steps, world.scenario->keep));
    world.ledger.count_pruned(steps, world.chaos->counters());
  }
  // A manifest's request that was given up may land after its step was pruned, and bring back the
  // manifest alone. No client can prevent that, and retention owes only the last steps.
  const std::ptrdiff_t surplus = std::ssize(steps) - world.scenario->keep;
  if (world.scenario->style && world.has_had_stragglers() && surplus > 0) {
    steps.erase(steps.begin(), steps.begin() + surplus);
  }
  for (const std::int64_t step : steps) {
    if (!has_had_rival || step == steps.back()) judge_step(rank, step, step == steps.back());
  }
}

}  // namespace shardkeep::simulation
