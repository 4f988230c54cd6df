// What a seed stands for: the storage, and the jobs that run on it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dice.h"
#include "manager/step_directory.h"
#include "model.h"

namespace shardkeep::simulation {

enum class Storage : std::uint8_t { SharedDisk, PrivateDisks, CachingMount, Bucket };

enum class Damage : std::uint8_t { None, Data, Manifest };

struct JobPlan {
  /// The host of each rank.
  std::vector<int> hosts;
  Sharding sharding = Sharding::Rows;
  int saves = 0;
  bool saves_in_background = false;
  /// Whether each rank writes several files.
  bool has_lanes = false;
  /// Whether a manager first saves the newest step once more.
  bool repeats_step = false;
  /// If above 0, a manager restores the step that many places before the latest, among all listed.
  int goes_back = 0;
  /// A manager saves the multiples of this, and sets out from the restored step plus `leap`.
  int every = 1;
  int leap = 1;
  /// The rank that hears of a preemption, and after how many steps.
  std::optional<std::pair<int, int>> preemption = {};
  /// The most time that a rank takes over a step. Without it, steps take a few milliseconds in a
  /// job that is preempted, and no time in any other.
  std::optional<Time> longest_step = {};
  /// Whether an evaluator pins the first step that it loads.
  bool pins = false;
  /// Whether its loads share their reads.
  bool shares_reads = false;
  /// Whether its messages take the route of a large job, combined within each host.
  bool combines = false;
  /// Whether the rendezvous store dies with rank 0.
  bool hosts_store = false;
  Time clock_error{0};
  /// If set: before the save with this number, the files of the oldest step are damaged.
  std::optional<int> rots_before_save = {};

  // Only with a local tier:
  /// Whether it ends by draining its last step.
  bool drains_at_end = false;
  /// For how long a bucket is out of reach, from the job's first save on.
  Time root_outage{0};
};

/// One life of the training job, and the load that judges what it leaves.
struct Act {
  JobPlan job;
  /// The jobs below start at about the time of the job's last save.
  std::optional<JobPlan> other_job = {};
  std::optional<JobPlan> reader = {};
  std::optional<JobPlan> evaluator = {};
  /// See Chaos::arm.
  int rarity = 0;
  bool spares_first_save = false;
  bool ends_in_power_cut = false;
  /// A host whose disk is then lost for good.
  std::optional<int> lost_host = {};
  JobPlan judge;
  /// What is then done to the latest step.
  Damage damage = Damage::None;
};

/// A local tier, on a further disk of each host.
struct TierPlan {
  int local_keep = 2;
  /// The steps that are due in the root, and those that it keeps for good.
  int root_every = 1;
  int keep_every = 0;
  /// As Scenario::room.
  int local_room = 0;
  /// The hosts below this number are one set, and the others a second. A job has one set whole.
  int hosts_per_set = 1;
};

struct Scenario {
  Storage storage = Storage::SharedDisk;
  /// The disk of each host.
  std::vector<int> disks = {0};
  Time miss_life{0};
  Time listing_life{0};
  Time timeout = std::chrono::seconds(4);
  int copies = 1;
  /// With a manager.
  std::optional<StepStyle> style = {};
  int keep = 0;
  /// Whether the run has an index of its steps, as a long one does.
  bool is_indexed = false;
  /// If above 0, a disk is full when it has data of more saves than this.
  int room = 0;
  /// See Model.
  int frozen_for = 0;
  /// With this, an act's `lost_host` and `damage` concern the local tier.
  std::optional<TierPlan> tiers = {};
  std::vector<Act> acts;

  static Scenario draw(std::uint64_t seed);
  [[nodiscard]] std::string describe() const;
};

}  // namespace shardkeep::simulation
