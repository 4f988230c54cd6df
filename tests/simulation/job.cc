#include "job.h"

#include <algorithm>
#include <utility>

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// A rank that fails may take limits::kGrace for each of: finding who is late, telling the others,
/// taking back its data, and parting. The rest is for oversleeping.
constexpr Time kOverrun = (4 * limits::kGrace) + 2s;
/// With this as the least size of a stable tensor, only the model's vector is too small.
constexpr std::int64_t kSmallestMatrixBytes = 80;

}  // namespace

Rank::Rank(World& world, const JobPlan& plan, std::unique_ptr<Group> group)
    : world_(&world), plan_(&plan), group_(std::move(group)), root_(world.open_store(host())) {}

Store& Rank::directory(std::int64_t step) {
  const std::optional<StepStyle> style = world_->scenario->style;
  return style ? steps_.emplace_back(*root_, step_name(*style, step)) : *root_;
}

SessionOptions Rank::session_options() const {
  Scheduler& scheduler = world_->chaos->scheduler();
  return {.timeout = world_->scenario->timeout,
          .interrupt =
              [process = &scheduler.process()] {
                if (std::exchange(process->is_interrupted, false))
                  fail(ErrorCode::Other, "interrupted");
              },
          .clock = &scheduler,
          .translate =
              [world = world_](const std::exception& thrown) {
                world->report(concat("a bug showed as an exception: ", thrown.what()));
                return Error(thrown.what());
              }};
}

void Rank::run_session(const char* verb, std::int64_t step,
                       const std::function<void(Session&)>& work) {
  const std::string path = std::to_string(step);
  Session session(*group_, {verb, path, path}, session_options());
  session.run([&] { work(session); });
}

std::optional<Error> Rank::call(const char* verb, std::int64_t step,
                                const std::function<void(Session&)>& work) {
  return attempt(verb, 1, [&] { run_session(verb, step, work); });
}

std::shared_ptr<Manager> Rank::open_manager(const Schedule::Rules& schedule,
                                            std::optional<Error>& failure, bool has_local_tier) {
  const Scenario& scenario = *world_->scenario;
  const TierPlan tiers = scenario.tiers.value_or(TierPlan{});
  ManagerOptions options{
      .typed_root = "run",
      .resolved_root = "run",
      .open_store = [this](const std::string& name) -> std::shared_ptr<Store> {
        return world_->open_store(host(), name);
      },
      .session = session_options(),
      .style = scenario.style.value_or(StepStyle::Native),
      .retention = {.last = scenario.keep,
                    .every = tiers.keep_every,
                    .unindexed_steps = scenario.is_indexed ? 1 : limits::kUnindexedSteps},
      .schedule = schedule,
      .least_stable_bytes =
          scenario.frozen_for > 0 ? kSmallestMatrixBytes : limits::kLeastStableBytes};
  if (has_local_tier) {
    options.local = {.path = "/local",
                     .open_store = [this](const std::string& name) -> std::shared_ptr<Store> {
                       return world_->open_local_store(host(), name);
                     },
                     .keep = tiers.local_keep,
                     .memory = 16 * limits::kMiB};
  }
  std::shared_ptr<Manager> manager;
  failure = call("open", 0, [&](Session& session) {
    manager = std::make_shared<Manager>(session, *group_, options);
    for (const std::string& warning : session.take_warnings()) {
      if (mentions(Error(warning), "passed over")) world_->chaos->count(Event::PassedOver);
    }
  });
  return failure ? nullptr : manager;
}

std::optional<Error> Rank::attempt(const char* verb, int timeouts,
                                   const std::function<void()>& work) {
  Chaos& chaos = *world_->chaos;
  Scheduler& scheduler = chaos.scheduler();
  Process& process = scheduler.process();
  const Time deadline = scheduler.now() - process.excused + (timeouts * world_->scenario->timeout);
  process.must_end_by = deadline + kOverrun;
  chaos.note("CALL", verb);
  std::optional<Error> failure;
  try {
    work();
  } catch (const Error& error) {
    failure = error;
  }
  scheduler.pass(0us);  // the dead are told nothing
  process.must_end_by = Time::max();
  const Time overrun = scheduler.now() - process.excused - deadline;
  world_->worst_overrun = std::max(world_->worst_overrun, overrun);
  chaos.note(failure ? "RAISED" : "RETURNED", failure ? failure->what() : verb);
  if (!failure) return failure;
  chaos.count(Event::FailedCall);
  if (overrun >= 0s) chaos.count(Event::TimedOut);
  if (mentions(*failure, "this is a bug")) world_->report(failure->what());
  return failure;
}

void launch_job(World& world, const std::string& name, const JobPlan& plan, Network::Keys& keys,
                Time delay, const std::function<void(Rank&)>& program) {
  Chaos& chaos = *world.chaos;
  Scheduler& scheduler = chaos.scheduler();
  const auto ranks = static_cast<int>(plan.hosts.size());
  const auto network = std::make_shared<Network>(chaos, keys, ranks);
  const auto job = static_cast<int>(scheduler.processes().size());
  if (plan.clock_error != 0s) chaos.count(Event::ClockError);
  Dice dice(scheduler.random());
  for (int number = 0; number < ranks; ++number) {
    const Process process{.name = name + std::to_string(number),
                          .job = job,
                          .host = plan.hosts[number],
                          .cores = dice.pick({1, 2}),
                          .slowness = dice.pick({1, 1, 1, 4}),
                          .clock_error = plan.clock_error};
    const Process& launched = scheduler.launch(process, [&, network, number, delay, program] {
      scheduler.pass(delay);
      Rank rank(world, plan,
                network->make_group(
                    number, plan.combines ? std::optional(plan.hosts[number]) : std::nullopt));
      program(rank);
    });
    if (number == 0 && plan.hosts_store) network->host_store_in(launched);
  }
}

}  // namespace shardkeep::simulation
