#include "chaos.h"

#include <algorithm>

#include "base/limits.h"

namespace shardkeep::simulation {

using namespace std::chrono_literals;

constexpr Time kLongestPause = 200ms;

Chaos::Chaos(Dice dice, Script script, Counters& counters, std::ostream* trace)
    : dice_(dice.split()),
      timing_(dice.split()),
      scheduler_(dice.split()),
      trace_(trace),
      counters_(&counters),
      script_(std::move(script)) {}

void Chaos::arm(int rarity, Time timeout) {
  rarity_ = rarity;
  timeout_ = timeout;
}

void Chaos::calm() {
  rarity_ = 0;
  has_struck_ = has_paused_ = false;
  bucket_returns_at_ = 0s;
}

void Chaos::note(std::string_view verb, std::string_view object) {
  trace_.note(scheduler_.now(), scheduler_.process().name, verb, object);
}

Chaos::Fate Chaos::meet(Medium medium, std::string_view verb, std::string_view object,
                        const Poll& poll) {
  const Process& process = scheduler_.process();
  // The rare slow operation lets a whole phase of another process slip in between two of these.
  const Time usual = medium == Medium::Network ? 50us : 200us;
  scheduler_.pass(timing_.below(usual * process.slowness * (timing_.one_in(40) ? 60 : 1)));
  count(Event::Operation);
  Fate fate = Fate::Succeeds;
  if (const auto fault = draw(medium, verb, object)) {
    note("FAULT", kFaultNames.at(static_cast<std::size_t>(*fault)));
    fate = inflict(*fault, medium);
    scheduler_.pass(0us);
  }
  if (const auto outage = outages_.find({&process, medium}); outage != outages_.end()) {
    if (medium == Medium::Disk && scheduler_.now() < outage->second) fate = Fate::Fails;
    while (medium != Medium::Disk && scheduler_.now() < outage->second) {
      scheduler_.sleep(limits::kPollInterval);
      poll();
    }
  }
  while (medium == Medium::Bucket && scheduler_.now() < bucket_returns_at_) {
    scheduler_.sleep(limits::kPollInterval);
    poll();
  }
  note(verb, object);
  return fate;
}

std::optional<Fault> Chaos::draw(Medium medium, std::string_view verb, std::string_view object) {
  if (rarity_ == 0) return std::nullopt;
  ++exposed_;
  if (script_) {
    for (Cue& cue : *script_) {
      if (scheduler_.process().name.starts_with(cue.process) && verb.starts_with(cue.verb) &&
          object.find(cue.part_of_name) != std::string_view::npos && cue.skipped-- == 0) {
        return cue.fault;
      }
    }
    return std::nullopt;
  }
  // Most operations on the network only look for a message.
  if (!dice_.one_in(medium == Medium::Network ? 12 * rarity_ : rarity_)) return std::nullopt;
  return static_cast<Fault>(dice_.below(kFaultNames.size()));
}

Time Chaos::some_while() { return dice_.below(dice_.pick<Time>({100ms, timeout_, 2 * timeout_})); }

Chaos::Fate Chaos::inflict(Fault fault, Medium medium) {
  Process& process = scheduler_.process();
  const Time duration = fault == Fault::Pause ? dice_.below(kLongestPause) : some_while();
  has_struck_ |= fault != Fault::Pause;
  switch (fault) {
    case Fault::Failure: count(Event::Failure); return Fate::Fails;
    case Fault::LostReply: count(Event::LostReply); return Fate::LosesReply;
    case Fault::Outage:
      count(Event::Outage);
      outages_[{&process, medium}] = scheduler_.now() + (dice_.one_in(2) ? duration : 1h);
      break;
    case Fault::Delay:
      count(Event::Delay);
      if (medium == Medium::Bucket) return Fate::LandsLate;
      process.excused += duration;
      scheduler_.pass(duration);
      break;
    case Fault::Pause:
      count(Event::Pause);
      has_paused_ = true;
      scheduler_.pass(duration);
      break;
    case Fault::Stall:
      count(Event::Stall);
      process.excused += duration;
      process.frozen_until = scheduler_.now() + duration;
      break;
    case Fault::Interrupt:
      count(Event::Interrupt);
      process.is_interrupted = true;
      break;
    case Fault::KillRank:
      count(Event::KilledRank);
      process.is_dead = true;
      break;
    case Fault::KillJob:
      count(Event::KilledJob);
      for (Process& other : scheduler_.processes()) other.is_dead |= other.job == process.job;
      break;
    case Fault::PowerCut: cut_power(process.host); break;
  }
  return Fate::Succeeds;
}

}  // namespace shardkeep::simulation
