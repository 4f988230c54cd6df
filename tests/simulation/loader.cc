// Loads and restores as a job would, and reports each result that the ledger rules out.
#include "loader.h"

#include "formats/dcp/index_writer.h"
#include "load/tensor_target.h"
#include "manifest/file_names.h"

namespace shardkeep::simulation {
namespace {

/// Collective. Loads the step that `loaded` names in a call of its own, and returns its failure.
std::optional<Error> try_load(Rank& rank, Ledger::Loaded& loaded) {
  return rank.call("load", loaded.step, [&](Session& session) {
    loaded = load_model(rank, session, rank.directory(loaded.step), loaded.step);
  });
}

bool finds_nothing(const Error& failure) {
  return failure.code() == ErrorCode::Unfinished || failure.code() == ErrorCode::NoCheckpoint;
}

/// Checks that .metadata names the save that was loaded, as stock readers go by that file alone.
void check_dcp_index(Rank& rank, const Ledger::Loaded& loaded) {
  World& world = rank.world();
  if (world.has_lost_disk(rank.host()) || world.has_had_stragglers()) return;
  const auto head = read_file(rank.directory(loaded.step), kDcpIndexName, kDcpIndexHeadBytes);
  if (dcp_index_owner(head.value_or("")) != loaded.id) {
    world.report(".metadata does not name the last save, which was acknowledged");
  }
}

/// Loads a step and checks it against the ledger. Returns the version that it holds, if it loads.
std::optional<int> check_step(Rank& rank, std::int64_t step, bool is_newest) {
  World& world = rank.world();
  Ledger::Loaded loaded;
  loaded.step = step;
  if (const auto failure = try_load(rank, loaded)) {
    const bool is_owed =
        world.scenario->style || world.ledger.owes_anything() || !finds_nothing(*failure);
    const bool was_damaged =
        step == world.ledger.damaged_step() && failure->code() == ErrorCode::Damaged;
    if (is_owed && !was_damaged) world.report(concat("a load failed: ", failure->what()));
    return std::nullopt;
  }
  const std::string violation = world.ledger.judge_load(loaded, world.ledger);
  world.report(violation);
  if (!violation.empty() || !loaded.version) return std::nullopt;
  if (rank.number() == 0) world.ledger.count_load(*loaded.version, world.chaos->counters());
  // Of an older step, .metadata is the first thing that pruning takes.
  if (is_newest && world.ledger.is_last_word(*loaded.version)) check_dcp_index(rank, loaded);
  return loaded.version;
}

/// Restores as a restarted job would. Returns the version, if there is one.
std::optional<int> check_restart(Rank& rank, Manager& manager) {
  World& world = rank.world();
  Ledger::Loaded loaded;
  const auto failure = rank.attempt("restore", kRestoreTimeouts, [&] {
    manager.restore({.may_be_new = true}, loader_into(rank, loaded));
  });
  world.latest.reset();
  if (failure) {
    const bool is_expected =
        failure->code() == ErrorCode::Damaged && world.ledger.may_resume_from_damage();
    if (!is_expected) world.report(concat("a restart failed: ", failure->what()));
    return std::nullopt;
  }
  if (!world.ledger.resumable().contains(loaded.version.value_or(0))) {
    world.report(concat("a restart resumed from version ", loaded.version.value_or(0),
                        ", which is not where the run was"));
  }
  if (loaded.version) world.latest = loaded;
  return loaded.version;
}

/// Checks which steps a run has kept, where a restart resumes, and what each step holds.
/// `is_one_line` is true if no two jobs have run side by side.
void check_run(Rank& rank, Manager& manager, bool is_one_line) {
  World& world = rank.world();
  const int keep = world.scenario->keep;
  const History history = manager.history(/*is_fresh=*/false);
  const bool has_lineage = is_one_line && world.scenario->style == StepStyle::Native;
  if (rank.number() == 0) {
    world.report(has_lineage ? world.ledger.judge_retention(history, keep)
                             : world.ledger.judge_steps(history.listed(), keep));
    world.ledger.count_pruned(history.listed(), world.chaos->counters());
  }
  if (is_one_line) check_shared_files(rank, history);
  const std::optional<int> latest = has_lineage ? check_restart(rank, manager) : std::nullopt;

  // A manifest's request that was given up may land after its step was pruned, and bring back the
  // manifest alone. No client can prevent that, and retention owes only the last steps.
  const bool has_stragglers = world.has_had_stragglers();
  const std::vector<std::int64_t> live = history.newest_first();
  std::vector<std::int64_t> steps = history.listed();
  if (has_stragglers || !is_one_line) {
    const bool owes_more = is_one_line && !world.ledger.has_rollbacks();
    steps = live;
    steps.resize(std::min<std::size_t>(steps.size(), owes_more ? keep : 1));
  }
  for (const std::int64_t step : steps) {
    const auto version = check_step(rank, step, !live.empty() && step == live.front());
    if (!version || !latest || has_stragglers || rank.number() != 0) continue;
    world.report(world.ledger.judge_place(*history.find(step), *version, *latest));
    if (history.find(step)->is_abandoned) world.chaos->count(Event::AbandonedStep);
  }
}

}  // namespace

Ledger::Loaded load_model(const Rank& rank, Session& session, Store& store, std::int64_t step) {
  const Model model = rank.make_model();
  TensorTarget target(model.state());
  Checkpoint checkpoint(store, resolve_path(session, store, CheckpointChoice{}));
  const bool shares_reads = rank.plan().shares_reads;
  load(session, checkpoint,
       {.memory = 16 * limits::kMiB,
        .sharing = shares_reads ? ReadSharing::Always : ReadSharing::Never},
       target);
  if (session.shared_bytes() > 0) rank.world().chaos->count(Event::SharedLoad);
  return {.step = step, .id = checkpoint.manifest().id, .version = model.version()};
}

StepLoader loader_into(Rank& rank, Ledger::Loaded& loaded) {
  return [&rank, &loaded](std::int64_t step, const auto& session, const auto& directory,
                          Tier /*tier*/) { loaded = load_model(rank, *session, *directory, step); };
}

void check_shared_files(Rank& rank, const History& history) {
  const Scenario& scenario = *rank.world().scenario;
  if (scenario.keep < 2 || scenario.frozen_for == 0 || rank.number() != 0) return;
  std::size_t steps = 0;
  std::map<std::string, std::size_t> links;
  for (const Step& step : history.steps) {
    if (step.kind != Step::Kind::Managed && step.kind != Step::Kind::Damaged) continue;
    ++steps;
    Store& store = rank.directory(step.number);
    const std::string data = data_directory(step.record.manifest_id);
    for (const std::string& name : store.list(data).value_or(Group::Keys{})) {
      ++links[store.inode_of(concat(data, "/", name))];
    }
  }
  links.erase("");
  if (steps > 1 &&
      std::ranges::any_of(links, [&](const auto& one) { return one.second == steps; })) {
    rank.world().report("one damaged file would take all kept steps with it");
  }
}

void read_beside(Rank& rank, const Ledger& earlier) {
  World& world = rank.world();
  Ledger::Loaded loaded;
  std::optional<Error> failure;
  if (!world.scenario->style) {
    failure = try_load(rank, loaded);
  } else if (const auto manager = rank.open_manager({}, failure)) {
    failure = rank.attempt("restore", kRestoreTimeouts, [&] {
      manager->restore({.may_be_new = !earlier.owes_anything()}, loader_into(rank, loaded));
    });
    if (!failure && loaded.id.empty()) return;
  }
  if (!failure) {
    world.report(world.ledger.judge_load(loaded, earlier));
  } else if (failure->code() == ErrorCode::Stale && !world.scenario->style) {
    world.chaos->count(Event::Overtaken);
  } else if (world.owes_readers() && earlier.owes_anything()) {
    world.report(concat("a reader failed without saying that it was overtaken: ", failure->what()));
  }
}

void check_final_state(Rank& rank, bool has_had_other_manager) {
  if (!rank.world().scenario->style) {
    check_step(rank, /*step=*/0, /*is_newest=*/true);
    return;
  }
  std::optional<Error> failure;
  if (const auto manager = rank.open_manager({}, failure)) {
    check_run(rank, *manager, !has_had_other_manager);
  }
  if (failure) rank.world().report(failure->what());
}

}  // namespace shardkeep::simulation
