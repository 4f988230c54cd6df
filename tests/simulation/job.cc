#include "job.h"

#include <algorithm>
#include <utility>

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// A rank that fails may take limits::kGrace for each of: finding who is late, telling the others,
/// taking back its data, and parting. The rest is for oversleeping.
constexpr Time kOverrun = (4 * limits::kGrace) + 2s;

}  // namespace

Rank::Rank(World& world, const JobPlan& plan, std::unique_ptr<Group> group)
    : world_(&world), plan_(&plan), group_(std::move(group)), root_(world.open_store(host())) {}

Store& Rank::directory(std::int64_t step) {
  const std::optional<StepStyle> style = world_->scenario->style;
  return style ? steps_.emplace_back(*root_, step_name(*style, step)) : *root_;
}

std::optional<Error> Rank::call(const char* verb, std::int64_t step,
                                const std::function<void(Session&)>& work) {
  Chaos& chaos = *world_->chaos;
  Scheduler& scheduler = chaos.scheduler();
  Process& process = scheduler.process();
  const Time timeout = world_->scenario->timeout;
  const Time deadline = scheduler.now() - process.excused + timeout;
  process.must_end_by = deadline + kOverrun;
  const auto interrupt = [&] {
    if (std::exchange(process.is_interrupted, false)) fail("interrupted");
  };
  const std::string path = std::to_string(step);
  chaos.note("CALL", verb);
  std::optional<Error> failure;
  try {
    Session session(*group_, {verb, path, path}, {timeout, interrupt, &scheduler});
    session.run([&] {
      try {
        work(session);
      } catch (const std::logic_error& error) {
        world_->report(concat("a bug showed as an exception: ", error.what()));
        throw;
      }
    });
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
      Rank rank(world, plan, network->make_group(number));
      program(rank);
    });
    if (number == 0 && plan.hosts_store) network->host_store_in(launched);
  }
}

}  // namespace shardkeep::simulation
