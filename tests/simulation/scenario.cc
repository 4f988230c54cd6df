#include "scenario.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// The last seed of each so many has a local tier.
constexpr std::uint64_t kSeedsPerTierRun = 8;

JobPlan draw_job(Dice& dice, const Scenario& scenario, int saves) {
  const auto hosts = static_cast<int>(scenario.disks.size());
  // A checkpoint on private disks needs all their hosts, though in any order.
  int ranks = saves > 0 ? dice.pick({1, 1, 2, 2, 2, 3}) : dice.pick({1, 1, 1, 2});
  if (scenario.storage == Storage::PrivateDisks) ranks = hosts + (dice.one_in(6) ? 1 : 0);
  JobPlan job;
  for (int rank = 0, first = dice.below(hosts); rank < ranks; ++rank) {
    job.hosts.push_back((first + rank) % hosts);
  }
  job.sharding = dice.pick({Sharding::Rows, Sharding::Columns, Sharding::ColumnsTwice});
  job.saves = saves;
  job.saves_in_background = dice.one_in(3);
  job.has_lanes = dice.one_in(4);
  job.repeats_step = dice.one_in(4);
  job.hosts_store = dice.one_in(2);
  // Saves are ordered by the ids that a listing shows, or else by the clock: one of them must be
  // right.
  if (saves > 0 && scenario.listing_life == 0s) {
    job.clock_error = dice.pick<Time>({0h, 0h, 0h, -1h, 1h});
  }
  return job;
}

Act draw_act(Dice& dice, const Scenario& scenario, bool is_first, bool is_last) {
  Act act;
  int saves = 1;
  if (is_first && is_last) saves = scenario.keep == 2 ? 3 : 2;
  if (is_first && !is_last) saves = dice.pick({1, 1, 2});
  act.job = draw_job(dice, scenario, saves);
  if (dice.one_in(7) && scenario.style != StepStyle::Xla)
    act.other_job = draw_job(dice, scenario, 1);
  if (dice.one_in(7)) act.reader = draw_job(dice, scenario, 0);
  const bool has_bystander = act.other_job || act.reader;
  act.rarity = dice.one_in(has_bystander || !is_first ? 2 : 16) ? 0 : dice.pick({15, 30, 60});
  act.spares_first_save = saves > 1 && !dice.one_in(4);
  act.ends_in_power_cut = dice.one_in(2);
  if (is_last && scenario.copies == 2 && scenario.storage == Storage::PrivateDisks &&
      dice.one_in(2)) {
    act.lost_host = dice.below(std::ssize(scenario.disks));
  }
  act.judge = draw_job(dice, scenario, 0);
  return act;
}

/// The lives of one run, one job at a time: with rollbacks, damage, evaluators and preemptions.
void draw_history(Dice& dice, Scenario& scenario) {
  scenario.style = StepStyle::Native;
  scenario.keep = dice.pick({1, 2, 2, 3});
  scenario.is_indexed = dice.one_in(2);
  const int acts = dice.pick({2, 2, 3});
  for (int number = 0; number < acts; ++number) {
    Act act = draw_act(dice, scenario, number == 0, number == acts - 1);
    act.other_job = act.reader = std::nullopt;
    JobPlan& job = act.job;
    job.saves = number == 0 ? dice.pick({2, 3}) : dice.pick({0, 1, 1, 2, 3});
    job.every = job.saves == 0 ? 100 : dice.pick({1, 1, 2});
    job.leap = dice.pick({1, 1, 1, 4});
    job.goes_back = number > 0 && !dice.one_in(3) ? dice.pick({1, 1, 2}) : 0;
    if (dice.one_in(4)) {
      job.preemption = {dice.below(std::ssize(job.hosts)), dice.below(3)};
      job.every = dice.pick({3, 100});
    }
    if (dice.one_in(4)) {
      act.evaluator = draw_job(dice, scenario, 0);
      act.evaluator->pins = dice.one_in(2);
    }
    if (number == 0 && !dice.one_in(4)) act.rarity = 0;  // so that there is a history to go back in
    act.spares_first_save = number == 0;
    if (number < acts - 1 && dice.one_in(5))
      act.damage = dice.pick({Damage::Data, Damage::Manifest});
    scenario.acts.push_back(act);
  }
}

/// Leaves the disk just the room that is promised to be enough, where that promise holds: with no
/// second job, and nothing kept besides.
void draw_room(Dice& dice, Scenario& scenario) {
  const bool keeps_more = std::ranges::any_of(scenario.acts, [](const Act& act) {
    return act.other_job || act.evaluator || act.job.goes_back > 0 || act.damage != Damage::None;
  });
  if (keeps_more || scenario.storage == Storage::Bucket || scenario.listing_life > 0s ||
      dice.one_in(3))
    return;
  scenario.room = std::max(scenario.keep, 1) + 1;
}

/// One life of a job that has a local tier.
Act draw_tier_act(Dice& dice, const Scenario& scenario, int host_set, bool is_first) {
  const int hosts = scenario.tiers.value_or(TierPlan{}).hosts_per_set;
  Act act{.job = draw_job(dice, scenario, 1), .judge = {.hosts = {0}}};
  JobPlan& job = act.job;
  job.hosts.clear();
  const int ranks = hosts + (dice.one_in(6) ? 1 : 0);
  for (int rank = 0, first = dice.below(hosts); rank < ranks; ++rank) {
    job.hosts.push_back((host_set * hosts) + ((first + rank) % hosts));
  }
  job.saves = is_first ? dice.pick({1, 2, 3, 4}) : dice.pick({0, 1, 2, 3});
  job.goes_back = !is_first && dice.one_in(3) ? dice.pick({1, 1, 2}) : 0;
  job.longest_step = dice.pick<Time>({1ms, 1ms, 100ms});
  job.drains_at_end = dice.one_in(2);
  job.combines = dice.one_in(12);
  if (dice.one_in(12)) job.preemption = {dice.below(ranks), dice.below(2)};
  if (scenario.storage == Storage::Bucket && dice.one_in(4)) {
    job.root_outage = dice.pick<Time>({1s, 1800ms, 1h});
  }
  act.rarity = dice.pick({0, 0, 60, 150, 400});
  act.spares_first_save = !dice.one_in(4);
  act.ends_in_power_cut = dice.one_in(2);
  if (dice.one_in(4)) act.lost_host = job.hosts[dice.below(ranks)];
  if (dice.one_in(8)) act.damage = Damage::Data;
  return act;
}

/// The lives of a run with a local tier. Between them, hosts are replaced or the job moves.
Scenario draw_tiers(Dice& dice) {
  using enum Storage;
  Scenario scenario{.storage = dice.pick({SharedDisk, CachingMount, Bucket, Bucket}),
                    .copies = dice.pick({1, 1, 2}),
                    .style = StepStyle::Native,
                    .keep = dice.pick({1, 2}),
                    .is_indexed = dice.one_in(4),
                    .frozen_for = dice.pick({0, 3, 1000}),
                    .acts = {}};
  TierPlan& tiers =
      scenario.tiers.emplace(TierPlan{.local_keep = dice.pick({1, 2}),
                                      .root_every = dice.pick({1, 1, 2, 100}),
                                      .keep_every = dice.pick({0, 0, 0, 2}),
                                      .hosts_per_set = dice.pick({1, 1, 2, 2, 2, 3})});
  scenario.disks.assign(2 * static_cast<std::size_t>(tiers.hosts_per_set), 0);
  if (scenario.storage == CachingMount) scenario.miss_life = 100ms;
  int host_set = 0;
  bool repeats_step = false;
  for (int number = 0, acts = dice.pick({1, 2, 2, 3}); number <= acts; ++number) {
    if (number > 0 && dice.one_in(4)) host_set = 1 - host_set;
    Act& act = scenario.acts.emplace_back(draw_tier_act(dice, scenario, host_set, number == 0));
    repeats_step |= act.job.repeats_step;
    if (number < acts) continue;
    // The last job only restores, and drains what the others have left.
    act = {.job = {.hosts = act.job.hosts, .drains_at_end = true}, .judge = act.judge};
  }
  // A step that may not be skipped needs room beyond what is promised to be enough.
  if (tiers.keep_every == 0 && !repeats_step) {
    tiers.local_room = tiers.local_keep + dice.pick({0, 1, 2, 2, 2});
  }
  return scenario;
}

/// Gives a manager's model a frozen part, and its jobs enough saves to reuse that.
void draw_frozen(Dice& dice, Scenario& scenario) {
  if (!scenario.style || !dice.one_in(4)) return;
  scenario.frozen_for = dice.pick({3, 4, 1000});
  for (Act& act : scenario.acts) {
    if (act.job.saves > 0) act.job.saves += 2;
  }
}

/// How a job's ranks talk. Both features need several ranks on a host to show, so they add some.
void draw_routes(Dice& dice, const Scenario& scenario, JobPlan& job) {
  job.shares_reads = scenario.storage != Storage::PrivateDisks && dice.one_in(3);
  job.combines = dice.one_in(6);
  if (job.shares_reads && job.hosts.size() < 3 && dice.one_in(2)) job.hosts.push_back(job.hosts[0]);
  if (job.combines)
    job.hosts.insert(job.hosts.end(), job.hosts.size() == 1 ? 2 : 1, job.hosts.back());
}

std::string describe_job(const JobPlan& job) {
  std::string hosts;
  for (const int host : job.hosts) hosts += concat(" ", host);
  return concat("on hosts", hosts, ", ", job.saves, " saves, clock off by ", job.clock_error / 1h,
                " h", job.goes_back > 0 ? ", going back" : "", job.preemption ? ", preempted" : "",
                job.root_outage > 0s ? ", losing the root" : "",
                job.drains_at_end ? ", draining" : "", job.shares_reads ? ", sharing reads" : "",
                job.combines ? ", combining messages" : "");
}

}  // namespace

Scenario Scenario::draw(std::uint64_t seed) {
  using enum Storage;
  Dice dice = Dice(~seed).split();
  if (seed % kSeedsPerTierRun == kSeedsPerTierRun - 1) return draw_tiers(dice);
  Scenario scenario;
  scenario.storage = dice.pick({SharedDisk, PrivateDisks, CachingMount, Bucket});
  scenario.disks.assign(dice.pick({1, 2, 2, 3}), 0);
  if (scenario.storage == PrivateDisks) {
    scenario.disks = {0, 1};
    if (dice.one_in(4)) scenario.disks.push_back(dice.pick({1, 2}));
  }
  if (scenario.storage == CachingMount) {
    scenario.miss_life = dice.pick<Time>({100ms, 500ms});
    scenario.listing_life = dice.pick<Time>({0s, 400ms});
  }
  // Long enough for a silent request to be given up and repeated.
  if (scenario.storage == Bucket && dice.one_in(8)) scenario.timeout = 25s;
  scenario.copies = dice.one_in(scenario.storage == PrivateDisks ? 2 : 16) ? 2 : 1;
  if (dice.one_in(6)) {
    draw_history(dice, scenario);
  } else {
    if (dice.one_in(4)) {
      scenario.style = dice.one_in(4) ? StepStyle::Xla : StepStyle::Native;
      scenario.keep = dice.pick({1, 1, 1, 2});
    }
    const int acts = dice.pick({1, 1, 2});
    for (int act = 0; act < acts; ++act) {
      scenario.acts.push_back(draw_act(dice, scenario, act == 0, act == acts - 1));
    }
  }
  draw_room(dice, scenario);
  for (Act& act : scenario.acts) {
    draw_routes(dice, scenario, act.job);
    draw_routes(dice, scenario, act.judge);
    for (std::optional<JobPlan>* job : {&act.other_job, &act.reader, &act.evaluator}) {
      if (*job) draw_routes(dice, scenario, **job);
    }
  }
  draw_frozen(dice, scenario);
  return scenario;
}

std::string Scenario::describe() const {
  constexpr std::array kNames{"a shared disk", "private disks", "a mount with caches", "a bucket"};
  std::string text =
      concat(disks.size(), " hosts on ", kNames.at(static_cast<std::size_t>(storage)),
             listing_life > 0s ? " that has stale listings" : "", ", copies=", copies);
  if (style)
    text += concat(style == StepStyle::Xla ? ", torch_xla's" : ", a", " manager with keep=", keep);
  if (is_indexed) text += " and an index";
  if (room > 0) text += concat(", room for ", room);
  if (frozen_for > 0) text += concat(", a base that is frozen for ", frozen_for);
  if (tiers) {
    text +=
        concat(", a local tier with keep=", tiers->local_keep, " and room for ", tiers->local_room,
               ", every=", tiers->root_every, ", keep_every=", tiers->keep_every);
  }
  for (const Act& act : acts) {
    text += "\n  a job " + describe_job(act.job);
    if (act.other_job) text += "; another job " + describe_job(*act.other_job);
    if (act.reader) text += "; a reader";
    if (act.evaluator) text += "; an evaluator";
    if (act.rarity > 0) text += "; faults";
    if (act.ends_in_power_cut) text += "; then a power cut";
    if (act.lost_host) text += concat("; host ", *act.lost_host, " loses its disk");
    if (act.damage != Damage::None) text += "; then the latest step is damaged";
  }
  return text;
}

}  // namespace shardkeep::simulation
