// Every operation on storage or on the network passes here, takes its time, and may meet a fault.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "events.h"
#include "scheduler.h"
#include "trace.h"

namespace shardkeep::simulation {

enum class Fault : std::uint8_t {
  Failure,
  LostReply,
  Outage,  // of storage or the network, for this process and for a while
  Delay,   // of this operation alone
  Pause,   // likewise, but too brief to excuse a failure
  Stall,   // of the whole process
  Interrupt,
  KillRank,
  KillJob,
  PowerCut,
};
inline constexpr std::array<std::string_view, 10> kFaultNames{
    "failure", "lost-reply", "outage",    "delay",    "pause",
    "stall",   "interrupt",  "kill-rank", "kill-job", "power-cut"};

/// A fault for one certain operation. Empty texts match all.
struct Cue {
  std::string_view process;
  std::string_view verb;
  std::string_view part_of_name;
  /// Matching operations to let pass first. One that an earlier cue takes does not count.
  std::int64_t skipped = 0;
  Fault fault = Fault::Failure;
};
/// Faults come on these cues alone, or else at random.
using Script = std::optional<std::vector<Cue>>;

class Chaos {
 public:
  enum class Medium : std::uint8_t { Disk, Bucket, Network };
  enum class Fate : std::uint8_t {
    Succeeds,
    Fails,
    LosesReply,  // it takes effect, and reports a failure
    LandsLate,   // on a bucket: it reports a failure, and takes effect some time after
  };

  Chaos(Dice dice, Script script, Counters& counters, std::ostream* trace);

  /// Whether the operation of every Cue has come.
  [[nodiscard]] bool has_met_cues() const {
    return !script_ ||
           std::ranges::all_of(*script_, [](const Cue& cue) { return cue.skipped < 0; });
  }

  /// An outage fails a disk's operations, and leaves the others waiting until `poll` throws.
  Fate meet(Medium medium, std::string_view verb, std::string_view object, const Poll& poll = {});

  /// One in `rarity` storage operations meets a fault from now on, and none if it is 0. Outages
  /// and stalls last up to twice `timeout`.
  void arm(int rarity, Time timeout);
  /// Whether there was a fault since the last calm(), other than a pause.
  [[nodiscard]] bool has_struck() const { return has_struck_; }
  /// The same, counting pauses.
  [[nodiscard]] bool has_paused() const { return has_struck_ || has_paused_; }
  /// Leaves every request to the bucket waiting for so long, or until calm(). It is no fault.
  void cut_off_bucket(Time duration) { bucket_returns_at_ = scheduler_.now() + duration; }
  void calm();
  /// The operations that could have met a fault.
  [[nodiscard]] std::int64_t exposed_operations() const { return exposed_; }

  void note(std::string_view verb, std::string_view object);
  void count(Event event) { counters_->count(event); }

  Scheduler& scheduler() { return scheduler_; }
  /// Random numbers for the details of faults.
  Dice& dice() { return dice_; }
  Trace& trace() { return trace_; }
  Counters& counters() { return *counters_; }

  /// Is given the host.
  std::function<void(int)> cut_power;

 private:
  std::optional<Fault> draw(Medium medium, std::string_view verb, std::string_view object);
  Fate inflict(Fault fault, Medium medium);
  Time some_while();

  Dice dice_;
  Dice timing_;
  Scheduler scheduler_;
  Trace trace_;
  Counters* counters_;
  Script script_;
  int rarity_ = 0;
  Time timeout_{0};
  bool has_struck_ = false;
  bool has_paused_ = false;
  Time bucket_returns_at_{0};
  std::int64_t exposed_ = 0;
  std::map<std::pair<const Process*, Medium>, Time> outages_;
};

}  // namespace shardkeep::simulation
